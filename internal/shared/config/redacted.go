package config

import (
	"cmp"
	"encoding/base64"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strings"

	"gopkg.in/yaml.v3"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/lib/redact"
	"github.com/prole-image/prole-image/internal/lib/text"
)

// Redacted is a config that others may read.
type Redacted struct {
	// YAML has every key that is set, and no comment.
	YAML []byte
	// Secrets are those of the config and of the files that it names, and all else there that could be one.
	Secrets []string
	// Unread says which of them could not be read, so that Secrets may lack some.
	Unread []string
}

// Text is shown only under the keys below, so that of a new key is hidden until it is listed. A key is written
// without list items and names in maps, and one under boards or nodes as the one at the top.
var (
	shownKeys = strings.Fields(`cluster join peers user.name wifi.country network.interface network.ignore
		tailscale.version tailscale.archive config-txt rpi5.page-size timezone packages updates.window updates.timezone
		backups.to files.path files.source files.mode files.owner cloud-init.user-data storage.data storage.paths
		storage.mounts.path storage.mounts.type k3s.version k3s.images k3s.new-keys registries.configs.tls.ca_file
		registries.configs.tls.cert_file registries.configs.tls.key_file addons.vip.address addons.vip.interface
		addons.vip.version addons.calico.version addons.calico.encapsulation addons.calico.api-endpoint
		addons.manifests.namespace addons.charts.name addons.charts.version addons.charts.namespace
		addons.charts.values-files addons.flux.branch addons.flux.path addons.flux.version
		host.sysctl host.modules host.ntp host.units host.ca-certificates
		match name role address gateway dns labels taints`)
	// locationKeys hold a path, which is shown, or a URL, of which only the host is.
	locationKeys = strings.Fields(`external.url tailscale.control-url storage.mounts.device registries.mirrors.endpoint
		addons.calico.source addons.manifests.source addons.charts.chart addons.charts.repo addons.flux.url
		addons.flux.source`)
	// fileKeys name local files that may hold secrets.
	fileKeys = strings.Fields(`files.source cloud-init.user-data registries.configs.tls.key_file
		addons.manifests.source addons.charts.values-files`)
	shownK3sKeys = strings.Fields(`cluster-cidr service-cidr cluster-dns cluster-domain service-node-port-range disable
		flannel-backend flannel-iface tls-san node-ip node-external-ip node-label node-taint advertise-address
		bind-address snapshotter egress-selector-mode default-local-storage-path write-kubeconfig-mode resolv-conf
		etcd-snapshot-dir etcd-snapshot-retention etcd-snapshot-schedule-cron`)
)

// Redact reads the config at path, with as many of its secrets as can be had. It needs no more than LoadOutline does.
func Redact(path string) (Redacted, error) {
	data, err := text.ReadLimited(path, maxFileSize)
	if err != nil {
		return Redacted{}, err
	}
	l, c, err := decodeFile(data, path, toBuild)
	if err != nil {
		return Redacted{}, err
	}
	r := redactor{loader: l}
	r.Secrets = l.referenced
	for _, fault := range l.faults {
		r.Unread = append(r.Unread, fault.Key+": "+fault.Message)
	}
	tree := r.walk(reflect.ValueOf(*c), "")
	redactValues(tree, redact.New(r.Secrets...))
	r.YAML, err = yaml.Marshal(tree)
	return r.Redacted, err
}

// redactValues is for a secret that also stands where text is shown.
func redactValues(n *yaml.Node, secrets redact.Secrets) {
	if n.Tag == "!!str" {
		n.Value = secrets.All(n.Value)
	}
	for i, inner := range n.Content {
		if n.Kind != yaml.MappingNode || i%2 == 1 {
			redactValues(inner, secrets)
		}
	}
}

type redactor struct {
	Redacted
	loader *loader
}

func scalar(value string) *yaml.Node {
	return &yaml.Node{Kind: yaml.ScalarNode, Tag: "!!str", Value: value}
}

func (r *redactor) walk(v reflect.Value, key string) *yaml.Node {
	n := &yaml.Node{Kind: yaml.MappingNode}
	switch value := v.Interface().(type) {
	case K3sKeys:
		for _, name := range slices.Sorted(maps.Keys(value)) {
			items := &yaml.Node{Kind: yaml.SequenceNode, Style: yaml.FlowStyle}
			for _, item := range value[name].Items {
				items.Content = append(items.Content, scalar(r.k3sValue(strings.TrimSuffix(name, "+"), item)))
			}
			if !value[name].List && len(items.Content) == 1 {
				items = items.Content[0]
			}
			n.Content = append(n.Content, scalar(name), items)
		}
		return n
	case Secret:
		return scalar(r.secret(key, string(value)))
	case RegistryAuth:
		login, _ := base64.StdEncoding.DecodeString(string(value.Auth)) // a wrong one is a secret as it stands
		_, password, _ := strings.Cut(string(login), ":")
		r.add(password)
		if value.Password != "" {
			r.add(value.Username + ":" + string(value.Password))
		}
	}
	switch v.Kind() {
	case reflect.Pointer:
		return r.walk(v.Elem(), key)
	case reflect.Struct:
		for _, f := range fields(v.Type()) {
			if value := v.FieldByIndex(f.Index); !value.IsZero() {
				inner := strings.TrimPrefix(strings.TrimPrefix(child(key, f.name), "nodes."), "boards.")
				n.Content = append(n.Content, scalar(f.name), r.walk(value, inner))
			}
		}
	case reflect.Map:
		byName := func(a, b reflect.Value) int { return cmp.Compare(a.String(), b.String()) }
		for _, name := range slices.SortedFunc(slices.Values(v.MapKeys()), byName) {
			n.Content = append(n.Content, scalar(r.location(name.String())), r.walk(v.MapIndex(name), key))
		}
	case reflect.Slice:
		n.Kind = yaml.SequenceNode
		for i := range v.Len() {
			n.Content = append(n.Content, r.walk(v.Index(i), key))
		}
	case reflect.String:
		return scalar(r.text(key, v.String()))
	default:
		return &yaml.Node{Kind: yaml.ScalarNode, Value: fmt.Sprint(v.Interface())}
	}
	return n
}

func (r *redactor) add(secrets ...string) { r.Secrets = append(r.Secrets, secrets...) }

func (r *redactor) secret(key, value string) string {
	if key == "files.content" || strings.Contains(strings.TrimSpace(value), "\n") {
		return r.content(value)
	}
	r.add(value)
	// A token of k3s ends in its password.
	if strings.HasPrefix(value, "K10") {
		r.add(value[strings.LastIndex(value, ":")+1:])
	}
	return redact.Mark
}

// content is for a whole file, of which most is no secret.
func (r *redactor) content(value string) string {
	if words := strings.Fields(value); len(words) == 1 && len(words[0]) >= 4 {
		r.add(words[0])
	}
	r.add(redact.Possible(value)...)
	return redact.Mark
}

func (r *redactor) text(key, value string) string {
	if slices.Contains(fileKeys, key) && !strings.Contains(value, "://") {
		r.readFiles(key, value)
	}
	switch {
	case slices.Contains(shownKeys, key):
		return value
	case slices.Contains(locationKeys, key):
		return r.location(value)
	case key == "kernel-args":
		return r.settings(value, " ")
	case key == "storage.mounts.options":
		return r.settings(value, ",")
	}
	r.add(redact.Possible(value)...)
	return redact.Mark
}

func (r *redactor) location(value string) string {
	if !strings.ContainsAny(value, "@?") && !strings.Contains(value, "://") {
		return value
	}
	shown, secrets := redact.URL(value)
	r.add(secrets...)
	return shown
}

func (r *redactor) k3sValue(name, value string) string {
	switch {
	case value == "true", value == "false", slices.Contains(shownK3sKeys, name):
		return value
	case strings.HasSuffix(name, "-arg"):
		return r.settings(value, " ")
	case strings.Contains(value, "://"):
		return r.location(value)
	case redact.IsSecretName(name):
		r.add(value)
	}
	r.add(redact.Possible(name + "=" + value)...)
	return redact.Mark
}

// setting is a name with a value, or a short name alone.
var setting = regexp.MustCompile(`^([\w.-]{1,40})=(.*)$|^[a-z_.-]{1,11}\d?$`)

// settings shows the names in a list of name=value, and such values as 3, false or memory.
func (r *redactor) settings(list, separator string) string {
	items := strings.Split(list, separator)
	for i, item := range items {
		secrets, match := redact.Possible(item), setting.FindStringSubmatch(item)
		r.add(secrets...)
		switch {
		case match == nil:
			items[i] = redact.Mark
		case len(secrets) > 0 || len(match[2]) > 6 || redact.IsSecretName(match[1]):
			items[i] = match[1] + "=" + redact.Mark
			// The rest may be a part of its value.
			if redact.IsSecretName(match[1]) {
				r.add(strings.Trim(strings.Join(append([]string{match[2]}, items[i+1:]...), separator), `"`))
				return strings.Join(items[:i+1], separator)
			}
		}
	}
	return strings.Join(items, separator)
}

// readFiles gathers the secrets of a local file, or of those in a directory.
func (r *redactor) readFiles(key, name string) {
	// An absolute path of a registry's key is one on the node.
	if key == "registries.configs.tls.key_file" && strings.HasPrefix(name, "/") {
		return
	}
	root, err := filepath.EvalSymlinks(r.loader.localPath(name))
	if err == nil {
		err = filepath.WalkDir(root, func(path string, _ fs.DirEntry, err error) error {
			if info, statErr := os.Stat(path); err != nil || statErr != nil || !info.Mode().IsRegular() {
				return err
			}
			data, err := text.ReadLimited(path, maxText)
			// A program holds nothing that a log could quote.
			if content := text.Plain(data); !strings.Contains(content, "\x00") {
				r.readFile(key, content)
			}
			return err
		})
	}
	if err != nil {
		r.Unread = append(r.Unread, fmt.Sprintf("%s: cannot read %s: %v", key, quote(name), hint.Cause(err)))
	}
}

var secretKind = regexp.MustCompile(`kind"?: *["']?Secret\b`)

// readFile spares the names of a manifest's workloads, which a log is about.
func (r *redactor) readFile(key, content string) {
	if key != "addons.manifests.source" {
		r.content(content)
		return
	}
	for document := range strings.SplitSeq(content, "\n---") {
		if secretKind.MatchString(document) {
			r.content(document)
		} else {
			r.add(redact.Named(envValue.ReplaceAllString(document, "$1: "))...)
		}
	}
}

// envValue joins the name of a container's variable with its value.
var envValue = regexp.MustCompile(`"?name"?: *["']?(\w+)["']?,?\s+"?value"?: *`)
