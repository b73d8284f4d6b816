//go:build linux

package system

import (
	"context"
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/node/host"
	"github.com/prole-image/prole-image/internal/provision/netconf"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/paths"
)

// k3sSysctls are what k3s and the kubelet set only as they start. Such a value stays when the config drops it.
var k3sSysctls = map[string]string{
	"net/ipv4/ip_forward": "1", "net/ipv4/conf/all/forwarding": "1", "net/ipv4/conf/default/forwarding": "1",
	"net/ipv6/conf/all/forwarding": "1", "net/ipv6/conf/default/forwarding": "1",
	"net/ipv4/conf/all/route_localnet":   "1",
	"net/bridge/bridge-nf-call-iptables": "1", "net/bridge/bridge-nf-call-ip6tables": "1",
	"vm/overcommit_memory": "1", "kernel/panic": "10", "kernel/panic_on_oops": "1",
	"kernel/keys/root_maxkeys": "1000000", "kernel/keys/root_maxbytes": "25000000",
}

// sysctls need no ledger: a value lasts for one boot, and so do the copies of the earlier ones.
type sysctls struct {
	host host.Host
	want map[string]string
}

// files returns those that a name stands for.
func (s sysctls) files(name string) []string {
	found, _ := fs.Glob(os.DirFS(s.host.Root), config.SysctlPath(name)[1:]) // the name's form has been checked
	for i := range found {
		found[i] = "/" + found[i]
	}
	return found
}

func (s sysctls) setAll(failed failures) {
	// A name with * sorts first, so that a whole name wins.
	for _, name := range slices.Sorted(maps.Keys(s.want)) {
		setting, files := "sysctl "+name+" = "+s.want[name], s.files(name)
		if len(files) == 0 && !s.comesLater(name) {
			failed.note(setting, errors.New("the kernel has none of that name, or its module is not in host.modules"))
		}
		for _, file := range files {
			failed.note(setting, s.set(file, s.want[name]))
		}
	}
}

// comesLater reports whether a sysctl is for interfaces that come with the pods. udev sets it on each.
func (s sysctls) comesLater(name string) bool {
	m := regexp.MustCompile(`^(net\.ipv[46]\.conf\.)([^.]+)(\..+)$`).FindStringSubmatch(name)
	return m != nil && (strings.Contains(m[2], "*") || netconf.IsClusterInterface(m[2])) &&
		len(s.files(m[1]+"default"+m[3])) > 0
}

func (s sysctls) set(file, value string) error {
	now := s.host.Read(file)
	if earlier := paths.EarlierSysctls + file; !s.host.Exists(earlier) {
		if err := s.host.Write(earlier, []byte(now), 0o600); err != nil {
			return err
		}
	}
	if slices.Equal(strings.Fields(now), strings.Fields(value)) {
		return nil
	}
	return s.write(file, value)
}

func (s sysctls) write(file, value string) error {
	f, err := os.OpenFile(s.host.Path(file), os.O_WRONLY|os.O_TRUNC, 0)
	if err != nil {
		return err
	}
	_, err = f.WriteString(value + "\n")
	return errors.Join(err, f.Close())
}

// restore gives those that the config has dropped their earlier values.
func (s sysctls) restore(ctx context.Context) error {
	var wanted, prefixes []string
	for name := range s.want {
		wanted = append(wanted, s.files(name)...)
	}
	copies := s.host.Path(paths.EarlierSysctls)
	err := filepath.WalkDir(copies, func(kept string, e fs.DirEntry, err error) error {
		file := strings.TrimPrefix(kept, copies)
		if err != nil || e.IsDir() || slices.Contains(wanted, file) {
			return nil //nolint:nilerr // there may be no copies at all
		}
		name, now := strings.TrimPrefix(file, "/proc/sys/"), s.host.Read(file)
		if earlier := s.host.Read(paths.EarlierSysctls + file); now != "" && now != k3sSysctls[name] {
			// Some can be changed only one way. The next boot has them as they were.
			if err := s.write(file, earlier); err != nil {
				s.host.Log.Warn("a sysctl keeps its value until the next boot", "error", err)
			}
			prefixes = append(prefixes, "--prefix="+file)
		}
		return os.Remove(kept)
	})
	if prefixes != nil {
		ctx, cancel := context.WithTimeout(ctx, commandTimeout)
		defer cancel()
		// A copy from the boot is from before the system's own settings.
		_, _ = s.host.Run(ctx, "/lib/systemd/systemd-sysctl", prefixes...) // a fault in those is not the config's
	}
	return err
}
