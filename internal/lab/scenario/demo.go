//go:build linux

package scenario

import (
	"os"

	"github.com/prole-image/prole-image/internal/lab"
	"github.com/prole-image/prole-image/internal/shared/config"
)

// Demo is the main job: two x86 machines, each booted from an SD card with a
// blank USB disk beside it, become a cluster. Neither is told an address or a token.
type Demo struct {
	Server, Agent         *lab.VM
	ServerName, AgentName string
	Images                []string
}

// Demo builds the images, powers the machines on, waits until kubectl shows both Ready,
// and has a pod on each call the other.
func (s *Scene) Demo() Demo {
	var d Demo
	boot := func(name string, role config.Role, memoryMiB int) *lab.VM {
		image := s.Build("x86", role)
		d.Images = append(d.Images, image)
		return s.Boot(lab.VMConfig{
			Name: name, Image: image, MemoryMiB: memoryMiB, Disks: []*lab.Disk{s.Lab.Disk(lab.DiskConfig{})},
		})
	}
	d.Agent = boot("agent", config.RoleAgent, 1024)
	d.Server = boot("server", config.RoleInit, 2048)
	s.Say("without KVM the next step takes minutes")
	d.ServerName = s.AwaitJoined(d.Server.Addr).Name
	d.AgentName = s.AwaitJoined(d.Agent.Addr).Name
	s.UseVM(d.Server)
	s.AwaitReady(d.ServerName)
	s.AwaitReady(d.AgentName)

	status, err := s.CLI("status")
	s.Must(err)
	s.Say("prole-image status\n%s", status)
	s.Say("kubectl get nodes -o wide\n%s", s.MustKubectl("get", "nodes", "-o", "wide"))
	if os.Getenv(K3sEnv) != "" {
		s.Say("no pods are tried: their image comes with the stand-in, and the lab reaches no registry")
		return d
	}
	s.ServeEverywhere()
	s.AwaitTalk(Member{d.Server, d.ServerName}, Member{d.Agent, d.AgentName})
	return d
}
