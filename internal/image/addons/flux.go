package addons

import (
	"bytes"
	"context"

	corev1 "k8s.io/api/core/v1"

	"github.com/prole-image/prole-image/internal/shared/addonfile"
	"github.com/prole-image/prole-image/internal/shared/config"
)

// fluxSystem names the namespace and the objects as `flux bootstrap` does, so that its repositories take them over.
const fluxSystem = "flux-system"

// fluxNeeds is what the source must hold for the steps to work.
var fluxNeeds = []addonfile.Ref{
	refTo("apiextensions.k8s.io/v1", "CustomResourceDefinition", "", "gitrepositories.source.toolkit.fluxcd.io"),
	refTo("apiextensions.k8s.io/v1", "CustomResourceDefinition", "", "kustomizations.kustomize.toolkit.fluxcd.io"),
	refTo("apps/v1", "Deployment", fluxSystem, "source-controller"),
	refTo("apps/v1", "Deployment", fluxSystem, "kustomize-controller"),
}

type named struct {
	Kind string `json:"kind,omitempty"`
	Name string `json:"name"`
}

type gitRepository struct {
	URL      string `json:"url"`
	Interval string `json:"interval"`
	Ref      struct {
		Branch string `json:"branch"`
	} `json:"ref"`
	Secret named `json:"secretRef,omitzero"`
}

type kustomization struct {
	Path       string     `json:"path"`
	Interval   string     `json:"interval"`
	Retry      string     `json:"retryInterval"`
	Prune      bool       `json:"prune"`
	Source     named      `json:"sourceRef"`
	Decryption decryption `json:"decryption,omitzero"`
}

type decryption struct {
	Provider string `json:"provider"`
	Secret   named  `json:"secretRef"`
}

func (r *renderer) flux(ctx context.Context) ([]addonfile.Addon, error) {
	f := r.cfg.Addons.Flux
	if f == nil {
		return nil, nil
	}
	sources := f.Source
	if len(sources) == 0 {
		sources = []string{"https://github.com/fluxcd/flux2/releases/download/" + f.Version + "/install.yaml"}
	}
	objects, err := r.components(ctx, "addons.flux", sources, fluxNeeds)
	if err != nil {
		return nil, err
	}
	// The controllers call each other by full names.
	if domain := r.serverKey("cluster-domain"); domain != "" {
		for i, o := range objects {
			if kindOf(o.Ref) == kindDeployment {
				objects[i].Body = bytes.ReplaceAll(o.Body, []byte(".svc.cluster.local"), []byte(".svc."+domain))
			}
		}
	}
	repository, err := r.repository(ctx, f)
	if err != nil {
		return nil, err
	}
	definitions, controllers := definitionsFirst("controllers", objects)
	return r.inTurn(addon("flux", definitions, controllers, repository, fluxSync(f))), nil
}

func (r *renderer) repository(ctx context.Context, f *config.Flux) (_ addonfile.Step, err error) {
	var login map[string][]byte
	if f.OverSSH() {
		login, err = r.sshLogin(ctx, f)
		if err != nil {
			return addonfile.Step{}, err
		}
	} else if f.Password != "" {
		login = basicLogin(f.Username, f.Password)
	}
	spec := gitRepository{URL: f.URL, Interval: "1m"}
	spec.Ref.Branch = f.Branch
	var objects []addonfile.Object
	if login != nil {
		objects = append(objects, secret(fluxSystem, fluxSystem, corev1.SecretTypeOpaque, login))
		spec.Secret.Name = fluxSystem
	}
	ref := refTo("source.toolkit.fluxcd.io/v1", "GitRepository", fluxSystem, fluxSystem)
	return step("repository", append(objects, withSpec(ref, spec))...), nil
}

func fluxSync(f *config.Flux) addonfile.Step {
	spec := kustomization{Path: f.Path, Interval: "10m", Retry: "1m", Prune: true}
	spec.Source = named{"GitRepository", fluxSystem}
	var objects []addonfile.Object
	if f.AgeKey != "" {
		data := map[string][]byte{"age.agekey": []byte(f.AgeKey + "\n")}
		key := secret(fluxSystem, "sops-age", corev1.SecretTypeOpaque, data)
		objects, spec.Decryption = append(objects, key), decryption{"sops", named{Name: key.Name}}
	}
	ref := refTo("kustomize.toolkit.fluxcd.io/v1", "Kustomization", fluxSystem, fluxSystem)
	return step("first sync", append(objects, withSpec(ref, spec))...)
}
