//go:build linux

package lab

import (
	"crypto/sha256"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

const tailscaleModule = "internal/lab/tailscale"

// The features that the lab's Tailscale is built without.
const (
	// tailscaleOutside would act on this machine, whose files a namespace shares, or call out of the lab.
	tailscaleOutside = `dns dbus resolved networkmanager linuxdnsfight logtail netlog clientupdate syspolicy tpm
		cloud aws kube captiveportal portmapper portlist posture useproxy acme oauthkey identityfederation`
	// tailscaleUnused would only take time to compile.
	tailscaleUnused = `ace appconnectors advertiseexitnode bird c2n capture cliconndiag completion completion_scripts
		conn25 debug debugeventbus debugportmapper desktop_sessions doctor drive flashappliance gro hujsonconf
		linkspeed netstack outboundproxy qrcodes relayserver remoteconfig serve ssh synology systray taildrop tap
		wakeonlan webbrowser webclient`
)

// TailscaleDir returns a directory with tailscaled, tailscale and the control
// server, control. The first call compiles them, which takes some minutes.
func TailscaleDir() (string, error) {
	root, err := repoRoot()
	if err != nil {
		return "", err
	}
	module := filepath.Join(root, tailscaleModule)
	tags := "ts_omit_" + strings.Join(strings.Fields(tailscaleOutside+" "+tailscaleUnused), ",ts_omit_")
	version := sha256.New()
	fmt.Fprintln(version, tags)
	for _, name := range []string{"go.mod", "control/main.go"} {
		data, err := os.ReadFile(filepath.Join(module, name))
		if err != nil {
			return "", err
		}
		version.Write(data)
	}
	return cached(fmt.Sprintf("tailscale-%.6x", version.Sum(nil)), func(dir string) error {
		cmd := exec.Command("go", "build", "-buildvcs=false", "-ldflags=-s -w", "-tags", tags, "-o", dir+"/",
			"tailscale.com/cmd/tailscaled", "tailscale.com/cmd/tailscale", "./control")
		cmd.Dir, cmd.Env = module, append(os.Environ(), "CGO_ENABLED=0")
		_, err := output(cmd)
		return err
	})
}
