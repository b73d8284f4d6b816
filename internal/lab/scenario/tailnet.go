//go:build linux

package scenario

import (
	"fmt"
	"net/http"
	"net/netip"
	"net/url"
	"os"
	"path/filepath"
	"time"

	"github.com/prole-image/prole-image/internal/lab"
	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/units"
)

// Tailnet is Tailscale's test control server and its relay, on the scene's LAN.
type Tailnet struct {
	URL string
	// Host is where they run.
	Host  *lab.Host
	scene *Scene
}

// Tailnet starts one, which takes any auth key until RequireKey is called.
func (s *Scene) Tailnet() *Tailnet {
	s.T.Helper()
	host := s.LAN.Host("control")
	listen := netip.AddrPortFrom(host.Addr, 80).String()
	t := &Tailnet{URL: "http://" + listen, Host: host, scene: s}
	host.Start(s.tailscale("control"), "-listen", listen)
	s.Await("the control server answers", func() error { return t.admin("auth-key", nil) })
	return t
}

func (s *Scene) tailscale(program string) string {
	s.T.Helper()
	dir, err := lab.TailscaleDir()
	s.Must(err)
	return filepath.Join(dir, program)
}

func (t *Tailnet) admin(action string, form url.Values) error {
	client := http.Client{
		Timeout: time.Minute, Transport: &http.Transport{DialContext: t.Host.DialContext, DisableKeepAlives: true},
	}
	answer, err := client.PostForm(t.URL+"/admin/"+action, form)
	if err != nil {
		return err
	}
	defer answer.Body.Close()
	if answer.StatusCode != http.StatusOK {
		return fmt.Errorf("the control server answers %s with %s", action, answer.Status)
	}
	return nil
}

// RequireKey refuses every other auth key, or with "" none. Unlike a
// real control server, this one then asks a machine that it knows for the key too.
func (t *Tailnet) RequireKey(key string) {
	t.scene.T.Helper()
	t.scene.Must(t.admin("auth-key", url.Values{"key": {key}}))
}

// Expire sets when a machine's own key expires. The zero time is never.
func (t *Tailnet) Expire(machine string, at time.Time) {
	t.scene.T.Helper()
	form := url.Values{"node": {machine}}
	if !at.IsZero() {
		form.Set("at", at.Format(time.RFC3339))
	}
	t.scene.Must(t.admin("expiry", form))
}

// Join puts a host that is no node on the tailnet. It returns a directory for its PATH, with its tailscale command.
func (t *Tailnet) Join(h *lab.Host, key string) (bin string) {
	s := t.scene
	s.T.Helper()
	dir := s.Lab.Dir()
	socket, bin := "--socket="+filepath.Join(dir, "socket"), filepath.Join(dir, "bin")
	daemon := h.Command(s.tailscale("tailscaled"), "--statedir="+dir, socket, "--no-logs-no-support")
	daemon.Env = []string{
		"PATH=" + os.Getenv("PATH"), "HOME=" + dir, "XTABLES_LOCKFILE=" + filepath.Join(dir, "xtables.lock"),
	}
	s.Lab.Start(h.Name+"-tailscaled", daemon)
	_, err := atomicfile.Write(filepath.Join(bin, "tailscale"),
		fmt.Appendf(nil, "#!/bin/sh\nexec '%s' '%s' \"$@\"\n", s.tailscale("tailscale"), socket), 0o755)
	s.Must(err)
	s.Await(h.Name+" is on the tailnet", func() error {
		_, err := h.Output(filepath.Join(bin, "tailscale"), "up", "--login-server="+t.URL, "--auth-key="+key,
			"--hostname="+h.Name, "--timeout=30s")
		return err
	})
	return bin
}

// flashTailscale puts on the boot disk what a build does.
func (n *Native) flashTailscale(t *config.Tailscale) *manifest.Tailscale {
	if t == nil {
		return nil
	}
	s := n.scene
	n.Put(paths.TailscaleKey, string(t.AuthKey))
	n.Put(units.TailscaledFile, string(units.Tailscale(true, config.K3sKeys{}.Pods()[0])[0].Data))
	s.Must(os.MkdirAll(n.Path(filepath.Dir(paths.Tailscale)), 0o755))
	for _, program := range []string{paths.Tailscale, paths.Tailscaled} {
		s.Must(os.Symlink(s.tailscale(filepath.Base(program)), n.Path(program)))
	}
	return &manifest.Tailscale{ControlURL: t.ControlURL}
}

// Tailscale runs the node's tailscale command.
func (n *Native) Tailscale(args ...string) (string, error) {
	return n.Output(n.Path(paths.Tailscale), append([]string{"--socket=" + n.Path(paths.TailscaleSocket)}, args...)...)
}
