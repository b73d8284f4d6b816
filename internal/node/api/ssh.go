//go:build linux

package api

import (
	"io/fs"
	"os"
	"regexp"
	"strconv"

	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

var sshdPort = regexp.MustCompile(`(?im)^[ \t]*Port[ \t="]+(\d+)`)

// readSSH reads OpenSSH's files. `sshd -T` fails where a socket starts sshd, until the first login.
func readSSH(h host.Host, user string) protocol.SSH {
	s := protocol.SSH{User: user}
	if !h.Exists("/usr/sbin/sshd") {
		return s
	}
	for _, key := range readAll(h, "etc/ssh/ssh_host_*_key.pub") {
		if key != "" { // ssh-keygen may be at work
			s.HostKeys = append(s.HostKeys, key)
		}
	}
	s.Port = 22
	// sshd listens on every port that is named, so any will do.
	for _, text := range append(readAll(h, "etc/ssh/sshd_config.d/*.conf"), h.Read("/etc/ssh/sshd_config")) {
		if match := sshdPort.FindStringSubmatch(text); match != nil {
			if port, err := strconv.ParseUint(match[1], 10, 16); err == nil {
				s.Port = uint16(port)
			}
		}
	}
	return s
}

func readAll(h host.Host, pattern string) (texts []string) {
	names, _ := fs.Glob(os.DirFS(h.Root), pattern) // the patterns are well formed
	for _, name := range names {
		texts = append(texts, h.Read(name))
	}
	return texts
}
