package config

import (
	"cmp"
	"encoding/base64"
	"fmt"
	"maps"
	"net/url"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/prole-image/prole-image/internal/shared/addonfile"
	"github.com/prole-image/prole-image/internal/shared/paths"
)

// nodePath returns the clean form of a path on the node that is the user's to fill.
func (l *loader) nodePath(key, p string) string {
	if p == "" {
		return ""
	}
	p = path.Clean(p)
	switch {
	case p == "/", paths.Within(p, "/proc", "/sys", "/dev", "/run"):
		l.fault(key, quote(p)+" belongs to the running system", "choose a path such as /srv/NAME")
	case paths.Within(p, paths.NodeBinary, paths.K3sBinary, paths.Manifest, paths.Credential, addonfile.Path,
		paths.BootDiskDir, paths.NodeSettings, registryDir):
		l.fault(key, quote(p)+" is written by prole-image", "choose another path")
	}
	return p
}

func (l *loader) checkFiles(section string, files []File) {
	seen := map[string]string{}
	for i := range files {
		f, key := &files[i], item(section, i)
		if strings.HasSuffix(f.Path, "/") {
			l.fault(key+".path", quote(f.Path)+" names a directory", "add the file's name")
		}
		f.Path = l.nodePath(key+".path", f.Path)
		l.once(seen, key+".path", f.Path)
		mode, _ := strconv.ParseUint(strings.TrimPrefix(cmp.Or(f.Mode, "644"), "0o"), 8, 32) // its format is checked
		f.Mode = fmt.Sprintf("%04o", mode)
		if (f.Source != "" || l.unread[key+".source"]) == l.given(key+".content") {
			l.fault(key, "needs either source or content", "give exactly one of the two")
		} else if f.Source != "" {
			f.Source = l.sourceOf(key+".source", *f)
		}
	}
}

const diskForms = "LABEL=, UUID=, PARTUUID=, PARTLABEL= or a path such as /dev/disk/by-id/..."

// disk returns the canonical form of a local device, without the quotes that blkid prints.
func (l *loader) disk(text string) (spec string, ok bool) {
	if tag, value, found := strings.Cut(text, "="); found && !strings.HasPrefix(tag, "/") {
		text = strings.ToUpper(tag) + "=" + strings.Trim(value, `"`)
	}
	return text, l.matches(`^((PART)?LABEL=[^\x00-\x1f\x7f]+|(PART)?UUID=[0-9A-Fa-f-]+|/dev/[!-~]+)$`, text)
}

func (l *loader) checkStorage(key string, s *Storage) {
	mountPoints := map[string]string{}
	s.Data = cmp.Or(s.Data, DataAuto)
	if s.Data != DataAuto {
		spec, ok := l.disk(s.Data)
		if !ok {
			l.fault(key+".data", quote(s.Data)+" does not name a disk", "write auto, "+diskForms)
		}
		s.Data = spec
	}
	l.checkDataPaths(key, s)
	for i := range s.Mounts {
		m, k := &s.Mounts[i], item(key+".mounts", i)
		m.Path = l.nodePath(k+".path", m.Path)
		l.once(mountPoints, k+".path", m.Path)
		for _, bind := range paths.Binds {
			if m.Path == bind.Target && m.Device != "" {
				l.fault(k+".path", m.Path+" is mounted from the data disk", "name the disk in storage.data instead")
			}
		}
		switch spec, ok := l.disk(m.Device); {
		case ok:
			m.Device = spec
		case m.Device == "":
			if m.Type != "" || m.Options != "" {
				l.fault(k+".device", "is missing, so type and options would have no effect",
					"add the device, or remove them")
			}
		case !l.matches(`^([!-~]+:/|//[!-~]+/)[^\x00-\x1f\x7f]*$`, m.Device):
			l.fault(k+".device", quote(m.Device)+" names neither a disk nor a network source",
				"write nas:/export, //nas/share, "+diskForms)
		}
	}
}

// maxDataPath keeps the name of a directory's mount unit, in which a byte may become four, within systemd's limit.
const maxDataPath = 60

func (l *loader) checkDataPaths(section string, s *Storage) {
	seen := map[string]string{}
	for i := range s.Paths {
		if s.Paths[i] == "" {
			continue // its format has been refused
		}
		key, dir := item(section+".paths", i), path.Clean(s.Paths[i])
		s.Paths[i] = dir
		l.once(seen, key, dir)
		bound := slices.ContainsFunc(paths.Binds, func(b paths.Bind) bool { return paths.Within(dir, b.Target) })
		if len(dir) > maxDataPath {
			l.fault(key, quote(dir)+" is longer than the limit of 60 bytes", "name a directory above it")
		} else if !bound && !paths.Movable(dir) {
			l.fault(key, quote(dir)+" holds part of the system, so it cannot be kept on the data disk",
				"name a directory of its own, such as /srv/data")
		}
	}
}

// registryDir is outside /etc/rancher, which the data disk hides.
const registryDir = "/etc/prole/registries"

func (l *loader) checkRegistries(c *Config) {
	for _, host := range slices.Sorted(maps.Keys(c.Registries.Mirrors)) {
		key := child("registries.mirrors", host)
		l.hasFormat(key, host, "registry")
		l.checkMirror(key, c.Registries.Mirrors[host])
	}
	for _, host := range slices.Sorted(maps.Keys(c.Registries.Configs)) {
		key, rc := child("registries.configs", host), c.Registries.Configs[host]
		l.hasFormat(key, host, "registry")
		if rc.Auth != nil {
			l.checkLogin(key+".auth", rc.Auth)
		}
		if rc.TLS != nil {
			c.Files = append(c.Files, l.registryFiles(key+".tls", host, rc.TLS)...)
		}
	}
}

func (l *loader) checkMirror(key string, m Mirror) {
	for i, endpoint := range m.Endpoint {
		if !strings.Contains(endpoint, "://") {
			endpoint = "https://" + endpoint
		}
		// A URL may hold a password, so it is not shown.
		if u, err := url.Parse(endpoint); err != nil || u.Host == "" || u.Scheme != "http" && u.Scheme != "https" {
			l.fault(item(key+".endpoint", i), "is not an http or https URL",
				"write it like https://registry.example.com:5000")
		}
	}
	for _, pattern := range slices.Sorted(maps.Keys(m.Rewrite)) {
		if _, err := regexp.Compile(pattern); err != nil {
			l.fault(child(key+".rewrite", pattern), "is not a regular expression", `write it like "^library/(.*)"`)
		}
	}
}

func (l *loader) checkLogin(key string, a *RegistryAuth) {
	if a.Password != "" && a.Username == "" {
		l.fault(key+".username", "is missing, though there is a password", "add it")
	}
	if a.Username != "" && a.Password == "" && a.Auth == "" && a.IdentityToken == "" {
		l.fault(key+".password", "is missing, though there is a username", "add it")
	}
	login, err := base64.StdEncoding.DecodeString(string(a.Auth))
	if a.Auth.Known() && (err != nil || !slices.Contains(login, ':')) {
		l.fault(key+".auth", "is not user:password in base64", "give username and password instead")
	}
}

// registryFiles returns the local files that t names, and points t at their place on the node.
func (l *loader) registryFiles(key, host string, t *RegistryTLS) []File {
	if (t.CertFile == "") != (t.KeyFile == "") {
		l.fault(key, "has only one of cert_file and key_file", "give both, or neither")
	}
	dir := path.Join(registryDir, strings.NewReplacer(":", "_", "*", "_default", "[", "", "]", "").Replace(host))
	var files []File
	carry := func(field, name, mode string, local *string) {
		if *local != "" && !path.IsAbs(*local) {
			file := File{Path: path.Join(dir, name), Source: *local, Mode: mode}
			file.Source = l.sourceOf(child(key, field), file)
			files, *local = append(files, file), file.Path
		}
	}
	carry("ca_file", "ca.crt", "0644", &t.CAFile)
	carry("cert_file", "client.crt", "0644", &t.CertFile)
	carry("key_file", "client.key", "0600", &t.KeyFile)
	return files
}
