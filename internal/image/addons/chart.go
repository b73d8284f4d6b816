package addons

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strings"

	"gopkg.in/yaml.v3"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/lib/text"
	"github.com/prole-image/prole-image/internal/shared/addonfile"
	"github.com/prole-image/prole-image/internal/shared/config"
)

// helmChart is the spec of k3s's HelmChart.
type helmChart struct {
	Chart           string         `json:"chart,omitempty"`
	Repo            string         `json:"repo,omitempty"`
	Version         string         `json:"version,omitempty"`
	Content         []byte         `json:"chartContent,omitempty"`
	Namespace       string         `json:"targetNamespace"`
	CreateNamespace bool           `json:"createNamespace"`
	Bootstrap       bool           `json:"bootstrap,omitempty"`
	Values          string         `json:"valuesContent,omitempty"`
	ValuesSecrets   []valuesSecret `json:"valuesSecrets,omitempty"`
	RepoLogin       named          `json:"authSecret,omitzero"`
	RegistryLogin   named          `json:"dockerRegistrySecret,omitzero"`
}

type valuesSecret struct {
	Name string   `json:"name"`
	Keys []string `json:"keys"`
}

func (r *renderer) charts(ctx context.Context) ([]addonfile.Addon, error) {
	var addons []addonfile.Addon
	for _, c := range r.cfg.Addons.Charts {
		objects, err := r.chart(ctx, c)
		if err != nil {
			return nil, fmt.Errorf("add the chart %s: %w", c.Name, err)
		}
		addons = append(addons, addon("charts/"+c.Name, step("install", objects...)))
	}
	return r.inTurn(addons...), nil
}

func (r *renderer) chart(ctx context.Context, c config.Chart) (objects []addonfile.Object, err error) {
	spec := helmChart{Namespace: c.Namespace, CreateNamespace: true, Bootstrap: c.Bootstrap, Values: string(c.Values)}
	if err := r.locateChart(ctx, c, &spec); err != nil {
		return nil, err
	}
	if spec.Content == nil && c.Password != "" {
		objects = append(objects, chartLogin(c, &spec))
	}
	if len(c.ValuesFiles) > 0 {
		p, from, files := &parser{}, valuesSecret{Name: c.Name + "-chart-values"}, map[string][]byte{}
		size := 0
		for i, file := range c.ValuesFiles {
			key := fmt.Sprintf("%03d.yaml", i)
			from.Keys, files[key] = append(from.Keys, key), p.values(file)
			size += len(files[key])
			if size > corev1.MaxSecretSize {
				p.fault(file, 0, "takes the chart's files of values past a Secret's limit of 1 MiB",
					"make them smaller")
				break
			}
		}
		if err := p.err(); err != nil {
			return nil, err
		}
		r.Warnings = append(r.Warnings, p.warnings...)
		objects = append(objects, secret(metav1.NamespaceSystem, from.Name, corev1.SecretTypeOpaque, files))
		spec.ValuesSecrets = []valuesSecret{from}
	}
	chart := withSpec(refTo("helm.cattle.io/v1", "HelmChart", metav1.NamespaceSystem, c.Name), spec)
	if len(chart.Body) > maxObject {
		return nil, hint.Usage(hint.With(errors.New("with its values it is past the 1.5 MiB that Kubernetes stores"),
			"move values to values-files, or make them smaller"))
	}
	return append(objects, chart), nil
}

// locateChart puts the chart itself into spec where it can, and else says where the cluster finds it.
func (r *renderer) locateChart(ctx context.Context, c config.Chart, spec *helmChart) (err error) {
	var archive []byte
	version := c.Version
	switch {
	case strings.HasPrefix(c.Chart, "oci://"):
		spec.Chart, spec.Version = c.Chart, c.Version
		r.warnf("the cluster will fetch the chart %s from its registry, so the build has not checked it; "+
			"`helm pull` makes a local archive", c.Name)
		return nil
	case c.Repo != "":
		archive, version, err = r.fromRepository(ctx, c)
	case config.IsURL(c.Chart):
		archive, err = r.fetch(ctx, c.Chart, loginOf(c))
	default:
		spec.Content, err = localChart(c.Chart)
		r.note(c.Chart, spec.Content)
		return err
	}
	if err != nil {
		return err
	}
	if err := checkArchive(archive); err != nil {
		return hint.With(fmt.Errorf("%s %w", c.Chart, err), "check its repo, chart and version")
	}
	if len(archive) <= maxChart {
		spec.Content = archive
		return nil
	}
	spec.Chart, spec.Repo, spec.Version = c.Chart, c.Repo, version
	r.warnf("the chart %s is too large to go into the image, "+
		"so the cluster will download it, without the lock's checksum", c.Name)
	return nil
}

func loginOf(c config.Chart) *url.Userinfo {
	if c.Password == "" {
		return nil
	}
	return url.UserPassword(c.Username, string(c.Password))
}

func chartLogin(c config.Chart, spec *helmChart) addonfile.Object {
	name := c.Name + "-chart-login"
	rest, inRegistry := strings.CutPrefix(c.Chart, "oci://")
	if !inRegistry {
		spec.RepoLogin.Name = name
		return secret(metav1.NamespaceSystem, name, corev1.SecretTypeBasicAuth, basicLogin(c.Username, c.Password))
	}
	type login struct {
		Auth []byte `json:"auth"`
	}
	host, _, _ := strings.Cut(rest, "/")
	auths := map[string]login{host: {[]byte(c.Username + ":" + string(c.Password))}}
	file, _ := json.Marshal(map[string]map[string]login{"auths": auths}) // plain data
	spec.RegistryLogin.Name = name
	return secret(metav1.NamespaceSystem, name, corev1.SecretTypeDockerConfigJson,
		map[string][]byte{corev1.DockerConfigJsonKey: file})
}

// values reads a file of a chart's values.
func (p *parser) values(file string) []byte {
	data, err := readFile(file)
	if err == nil && len(data) > corev1.MaxSecretSize {
		err = errors.New("it is larger than a Secret's limit of 1 MiB")
	}
	if err != nil {
		p.fault(file, 0, "cannot be read: "+err.Error(), "check the file")
		return nil
	}
	plain := text.Plain(data)
	d := document{1, plain}
	nodes := p.read(file, d)
	if slices.ContainsFunc(nodes, func(n *yaml.Node) bool { return n.Kind != yaml.MappingNode }) {
		p.fault(file, 0, "is not a set of `key: value` lines", "check that it holds the chart's values")
	} else if len(nodes) > 0 {
		p.toJSON(file, d)
	}
	return []byte(cmp.Or(plain, "{}"))
}
