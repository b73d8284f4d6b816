package addons

import (
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/shared/addonfile"
	"github.com/prole-image/prole-image/internal/shared/config"
)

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
		if f.DeployKey != "" {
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
