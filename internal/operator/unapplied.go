package operator

import (
	"bytes"
	"cmp"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/image/tailscale"
	"github.com/prole-image/prole-image/internal/lib/filesum"
	"github.com/prole-image/prole-image/internal/project/lock"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/k3srelease"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/revision"
)

// Unapplied is a setting in which a node differs from the project, and which `apply` does not change.
type Unapplied struct {
	Setting string `json:"setting"`
	Message string `json:"message"`
	Next    string `json:"next"`
}

// wanted is what a build would give a node now, as far as the config and the lock tell without a download.
type wanted struct {
	*config.Config
	lock *lock.Lock
	// images are as in protocol.Built, and so is tailscaled, by architecture, for a local archive.
	images, tailscaled map[string]string
}

func readWanted(cfg *config.Config, l *lock.Lock, arches []string) (w wanted, err error) {
	w = wanted{cfg, l, map[string]string{}, map[string]string{}}
	for _, archive := range cfg.K3s.Images {
		w.images[filepath.Base(archive)], err = filesum.OfEnds(archive)
		if err != nil {
			return w, fmt.Errorf("read k3s.images: %w", err)
		}
	}
	if cfg.Tailscale == nil || cfg.Tailscale.Archive == "" {
		return w, nil
	}
	for _, arch := range arches {
		// An archive is for one architecture, and says nothing of the others.
		if p, err := tailscale.Unpack(cfg.Tailscale.Archive, arch); err == nil {
			w.tailscaled[arch], _ = filesum.Ends(bytes.NewReader(p.Daemon), int64(len(p.Daemon))) // it is in memory
		}
	}
	return w, nil
}

// unapplied compares all that config.Portable leaves out of a revision, or that only a build acts on.
func (w wanted) unapplied(s protocol.Status, built *protocol.Built) []Unapplied {
	all := []Unapplied{w.k3s(s.K3sVersion)}
	if built != nil {
		rebuild := "build an image, and flash the node's boot disk with it; the node keeps its data disk and its name"
		if built.InPlace {
			rebuild = "run `prole-firstboot reset --uninstall` on the node, and install a new bundle"
		}
		own := maps.Clone(built.Images)
		airgap := k3srelease.AssetName(s.Arch, k3srelease.Airgap)
		_, hasAirgap := own[airgap]
		if _, listed := w.images[airgap]; listed {
			hasAirgap = w.K3s.Airgap
		} else {
			delete(own, airgap)
		}
		all = append(all,
			Unapplied{"k3s.airgap", onlyOneHas("k3s's own container images", hasAirgap, w.K3s.Airgap), rebuild},
			Unapplied{"k3s.images", w.archives(own),
				rebuild + "; or make " + paths.StagedImages + " match, and reboot"},
			Unapplied{"tailscale.version", w.tailscaleVersion(built), rebuild},
			Unapplied{"tailscale.archive", w.tailscaleArchive(built, s.Arch), rebuild},
			Unapplied{"cloud-init", w.userData(built), rebuild},
			Unapplied{"base", w.base(built.Base), rebuild + "; or have `prole-image update` bring its packages up"},
		)
	}
	return slices.DeleteFunc(all, func(u Unapplied) bool { return u.Message == "" })
}

func onlyOneHas(what string, node, config bool) string {
	switch {
	case node == config:
		return ""
	case node:
		return "the node has " + what + ", and the config has not"
	}
	return "the config has " + what + ", and the node has not"
}

// k3s goes by the release that the lock pins, and for a channel is content with a later one of that channel.
func (w wanted) k3s(running string) Unapplied {
	asked := w.K3s.Version
	version, channel := w.lock.K3s.For(asked), k3srelease.IsChannel(asked)
	have, err := k3srelease.ParseVersion(running)
	if kubernetes, _, _ := strings.Cut(running, "+"); err != nil {
		have, err = k3srelease.ParseVersion(kubernetes + "+k3s1") // a build of one's own has another ending
	}
	if err != nil {
		return Unapplied{} // it has no k3s yet
	}
	want, unpinned := k3srelease.ParseVersion(version)
	u := Unapplied{
		Setting: "k3s.version", Message: fmt.Sprintf("the node runs %s, and the config asks for %s", running, version),
		Next: fmt.Sprintf("k3s cannot go back, so set k3s.version to %s", have),
	}
	minor, _, _ := strings.Cut(asked, "-")
	switch {
	case want == have:
		return Unapplied{}
	case unpinned == nil && want.Compare(have) > 0:
		u.Next = fmt.Sprintf("run `prole-image upgrade %s`", want)
	case !channel && want.Compare(have) < 0:
	case channel && strings.HasPrefix(minor, "v") && !strings.HasPrefix(have.String(), minor+"."):
		u.Next = fmt.Sprintf("run `prole-image upgrade` with a release of %s, if that is newer; "+
			"or set k3s.version to %s", minor, have)
	default:
		return Unapplied{}
	}
	return u
}

func (w wanted) archives(have map[string]string) string {
	var differ []string
	for name, sum := range w.images {
		if own, staged := have[name]; !staged {
			differ = append(differ, "lacks "+name)
		} else if own != sum {
			differ = append(differ, "has another "+name)
		}
	}
	for name := range have {
		if _, listed := w.images[name]; !listed {
			differ = append(differ, "still has "+name)
		}
	}
	if differ == nil {
		return ""
	}
	slices.Sort(differ)
	return "the node " + strings.Join(differ, ", ")
}

func (w wanted) tailscaleVersion(built *protocol.Built) string {
	if w.Tailscale == nil || w.Tailscale.Archive != "" {
		return ""
	}
	version := w.lock.Tailscale.For(w.Tailscale.Version)
	if version == config.TailscaleStable || version == built.Tailscale {
		return ""
	}
	have := cmp.Or(built.Tailscale, "a local archive")
	return fmt.Sprintf("the node has %s, and the config asks for %s", have, version)
}

func (w wanted) tailscaleArchive(built *protocol.Built, arch string) string {
	if sum := w.tailscaled[arch]; sum != "" && sum != built.Tailscaled {
		return "the node has another tailscaled than " + filepath.Base(w.Tailscale.Archive)
	}
	return ""
}

func (w wanted) userData(built *protocol.Built) string {
	content := w.CloudInit.Content
	switch has, wants := built.UserData != "", len(content) > 0; {
	case !built.CloudInit:
		return "" // a build would leave it out too
	case has && wants && built.UserData != revision.Sum(content):
		return "the node has booted with other user-data"
	default:
		return onlyOneHas("user-data", has, wants)
	}
}

func (w wanted) base(checksum string) string {
	pinned := slices.ContainsFunc(slices.Collect(maps.Values(w.lock.Bases)),
		func(b lock.Base) bool { return strings.EqualFold(b.Checksum, checksum) })
	if checksum == "" || pinned || len(w.lock.Bases) == 0 {
		return ""
	}
	return fmt.Sprintf("the node was built from %.19s, which %s no longer pins", checksum, lock.FileName)
}
