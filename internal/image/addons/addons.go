// Package addons renders the config's add-ons into the bundle that a server's image carries.
package addons

import (
	"context"
	"fmt"
	"io"
	"net/netip"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/lib/download"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/project"
	"github.com/prole-image/prole-image/internal/project/lock"
	"github.com/prole-image/prole-image/internal/shared/addonfile"
	"github.com/prole-image/prole-image/internal/shared/config"
)

// Options says what to render, and with which means.
type Options struct {
	// Project's lock gets the pins, for the caller to save.
	Project *project.Project
	Client  *download.Client
	Cache   *download.Cache
	Log     io.Writer
	// Update fetches afresh what the lock pins, but for host keys.
	Update bool
	// DryRun keeps no deploy key that is made.
	DryRun bool
}

// Result is zero for a config without add-ons.
type Result struct {
	Bundle []byte
	// Secrets names the add-ons that hold any.
	Secrets  []string
	Warnings []string
}

type renderer struct {
	Options
	Result
	cfg *config.Config
	// pins and hostKeys replace the lock's, so that it keeps nothing which is out of use.
	pins     map[string]lock.Addon
	hostKeys map[string]string
}

func newRenderer(o Options) *renderer {
	return &renderer{Options: o, cfg: o.Project.Config, pins: map[string]lock.Addon{}, hostKeys: map[string]string{}}
}

// Render fetches and checks everything that the add-ons need.
func Render(ctx context.Context, o Options) (Result, error) {
	r := newRenderer(o)
	if err := Check(r.cfg, o.Project.ConfigPath); err != nil {
		return Result{}, err
	}
	var all []addonfile.Addon
	parts := []func(context.Context) ([]addonfile.Addon, error){r.vip, r.calico, r.manifests, r.charts, r.flux}
	for _, part := range parts {
		addons, err := part(ctx)
		if err != nil {
			return Result{}, err
		}
		all = append(all, addons...)
	}
	o.Project.Lock.Addons, o.Project.Lock.HostKeys = r.pins, r.hostKeys
	if len(all) == 0 {
		return Result{}, nil
	}
	for i, a := range all {
		for _, step := range a.Steps {
			all[i].Secret = all[i].Secret || holdsSecret(step.Objects)
		}
		if all[i].Secret {
			r.Secrets = append(r.Secrets, a.Name)
		}
	}
	var vip netip.Addr
	if v := r.cfg.Addons.VIP; v != nil {
		vip = netip.MustParseAddr(v.Address)
	}
	var err error
	r.Bundle, err = addonfile.Marshal(vip, all)
	return r.Result, err
}

func (r *renderer) warnf(format string, args ...any) {
	r.Warnings = append(r.Warnings, fmt.Sprintf(format, args...))
}

// inTurn makes each add-on come after the one before it, and the first after the pod network.
// Manifests, charts and Flux do not wait for each other, since any may bring a kind that another needs.
func (r *renderer) inTurn(addons ...addonfile.Addon) []addonfile.Addon {
	for i := range addons {
		if i > 0 {
			addons[i].After = addons[i-1].Name
		} else if r.cfg.Addons.Calico != nil {
			addons[i].After = calicoName
		}
	}
	return addons
}

// Check reports, as *config.Faults, what is wrong with the keys and local files that
// the add-ons name. It uses no network. path is the config's.
func Check(cfg *config.Config, path string) error {
	a, own, all := cfg.Addons, &parser{strict: true}, &parser{}
	keyFault := func(key string, err error, fix string) {
		if err != nil {
			all.faults = append(all.faults, config.Fault{File: path, Key: key, Message: err.Error(), Fix: fix})
		}
	}
	components := func(key string, sources []string, needs []addonfile.Ref) {
		before := len(all.faults)
		objects := all.parseAllLocal(sources)
		if len(sources) > 0 && !slices.ContainsFunc(sources, config.IsURL) && len(all.faults) == before {
			keyFault(key, lacks(objects, needs), "name all the files that the release publishes for it")
		}
	}
	for _, m := range a.Manifests {
		own.namespace = m.Namespace
		own.parseAllLocal([]string{m.Source})
	}
	if a.Calico != nil {
		components("addons.calico.source", a.Calico.Source, calicoNeeds)
	}
	for _, c := range a.Charts {
		for _, file := range c.ValuesFiles {
			all.values(file)
		}
		if c.Repo == "" && !config.IsURL(c.Chart) {
			if _, err := localChart(c.Chart); err != nil {
				all.fault(c.Chart, 0, err.Error(), hint.Next(err))
			}
		}
	}
	if f := a.Flux; f != nil {
		components("addons.flux.source", f.Source, fluxNeeds)
		if f.DeployKey.Known() {
			_, err := publicHalf([]byte(f.DeployKey))
			keyFault("addons.flux.deploy-key", err,
				"give a private key without a passphrase as {file: PATH}, or remove it to have one made")
		}
		if len(f.KnownHosts) > 0 {
			err := checkKnownHosts(strings.Join(f.KnownHosts, "\n"), sshAddress(f))
			keyFault("addons.flux.known-hosts", err, "give the lines that `ssh-keyscan` prints for the host")
		}
	}
	all.faults = append(all.faults, own.faults...)
	return all.err()
}

func (p *parser) parseAllLocal(sources []string) (objects []addonfile.Object) {
	for _, source := range sources {
		if !config.IsURL(source) {
			objects = append(objects, p.parseLocal(source, nil)...)
		}
	}
	return objects
}
