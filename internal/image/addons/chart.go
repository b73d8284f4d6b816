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
	"k8s.io/apimachinery/pkg/util/version"

	"github.com/prole-image/prole-image/internal/lib/download"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/lib/text"
	"github.com/prole-image/prole-image/internal/lib/yamldoc"
	"github.com/prole-image/prole-image/internal/project/lock"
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

// maxIndexValues is more than a real index of the size maxFile has.
const maxIndexValues = 8_000_000

// release is an entry of a chart repository's index.
type release struct {
	Version, Digest string
	URLs            []string
}

// fromRepository returns the archive that the lock pins, and pins one if it has none.
func (r *renderer) fromRepository(ctx context.Context, c config.Chart) (archive []byte, version string, err error) {
	key := strings.TrimSpace(c.Repo + " " + c.Chart + " " + c.Version)
	pin := r.pinned(key)
	address := pin.URL
	if address == "" {
		found, err := r.lookUp(ctx, c)
		if err != nil {
			return nil, "", err
		}
		address = found.URLs[0]
		pin = lock.Addon{Version: found.Version, URL: download.Redact(address), Checksum: found.Digest}
	}
	// As with helm, the login is for the repository's own host alone.
	login := loginOf(c)
	if origin(address) != origin(c.Repo) {
		login = nil
	}
	archive, pin.Checksum, err = r.download(ctx, address, pin.Checksum, login)
	r.pins[key] = pin
	return archive, pin.Version, err
}

func origin(address string) string {
	u, err := url.Parse(address)
	if err != nil {
		return ""
	}
	return u.Scheme + "://" + u.Host
}

// lookUp returns the release that c asks for, or else the newest stable one. Its first URL is absolute.
func (r *renderer) lookUp(ctx context.Context, c config.Chart) (release, error) {
	data, _, err := r.download(ctx, c.Repo+"/index.yaml", "", loginOf(c))
	if err != nil {
		return release{}, hint.With(err, "check its repo, which is the URL that `helm repo add` takes, and the network")
	}
	const useRepoURL = "give the URL that `helm repo add` takes"
	reader := yamldoc.Reader{Limits: yamldoc.Limits{Depth: yamldoc.Standard.Depth, Values: maxIndexValues,
		Text: maxFile}}
	docs, fault := reader.Read(text.Plain(data))
	if fault != nil {
		return release{}, hint.With(fmt.Errorf("%s is not a chart repository; in its index.yaml, %w", c.Repo, fault),
			useRepoURL)
	}
	var index struct{ Entries map[string][]release }
	if len(docs) == 0 || docs[0].Decode(&index) != nil || len(index.Entries) == 0 {
		return release{}, hint.With(fmt.Errorf("%s is not a chart repository", c.Repo), useRepoURL)
	}
	var found release
	var newest *version.Version
	for _, entry := range index.Entries[c.Chart] {
		v, err := version.ParseSemantic(entry.Version)
		switch {
		case len(entry.URLs) == 0:
		case c.Version != "":
			if strings.TrimPrefix(entry.Version, "v") == strings.TrimPrefix(c.Version, "v") {
				found = entry
			}
		case err == nil && v.PreRelease() == "" && (newest == nil || newest.LessThan(v)):
			found, newest = entry, v
		}
	}
	if found.URLs == nil {
		return found, hint.Usage(hint.With(fmt.Errorf("%s has no %s", c.Repo, strings.TrimSpace(c.Chart+" "+c.Version)),
			"check its chart and version; `helm search repo --versions` lists them"))
	}
	base, _ := url.Parse(c.Repo + "/") // loading has checked it
	address, err := base.Parse(found.URLs[0])
	if err != nil || address.Scheme != "https" && address.Scheme != "http" {
		err := fmt.Errorf("%s keeps %s at %.200q, which is no download", c.Repo, c.Chart, found.URLs[0])
		return found, hint.Usage(hint.With(err,
			"if that is an oci URL, give it as chart, with version and without repo"))
	}
	found.URLs[0] = address.String()
	return found, nil
}
