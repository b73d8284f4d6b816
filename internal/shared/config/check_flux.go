package config

import (
	"cmp"
	"path"
	"strings"
)

const fluxKey = "addons.flux"

func (f *Flux) OverSSH() bool { return strings.HasPrefix(f.URL, "ssh://") }

func (l *loader) checkFlux(f *Flux) {
	l.release(fluxKey, &f.Version, defaultFlux, f.Source)
	f.Branch = cmp.Or(strings.TrimPrefix(f.Branch, "refs/heads/"), "main")
	if l.matches(`[\x00-\x20~^:?*\[\\]|\.\.|^[-/]|[/.]$`, f.Branch) {
		l.fault(fluxKey+".branch", quote(f.Branch)+" is not a branch's name", "write it like main")
	}
	dir := path.Clean(strings.TrimLeft(f.Path, "/"))
	if strings.HasPrefix(dir+"/", "../") || strings.Contains(dir, `\`) {
		l.fault(fluxKey+".path", quote(f.Path)+" is not a directory of the repository", "write it like clusters/home")
	}
	f.Path = "./"
	if dir != "." {
		f.Path += dir
	}
	if f.AgeKey.Known() && !l.matches(`(?m)^AGE-SECRET-KEY-(PQ-)?1[0-9A-Z]{58}$`, string(f.AgeKey)) {
		l.fault(fluxKey+".sops-age-key", "holds no line that is an age secret key",
			"give the file that `age-keygen -o` wrote, as {file: PATH}; age1... is the public half")
	}
	l.checkRepository(f)
}

func (l *loader) checkRepository(f *Flux) {
	const key = fluxKey + ".url"
	// Flux takes only the long form of what a forge shows as git@HOST:PATH.
	if host, dir, ok := strings.Cut(f.URL, ":"); ok && !IsURL(f.URL) && strings.Contains(host, "@") {
		f.URL = "ssh://" + host + "/" + strings.TrimPrefix(dir, "/")
	}
	u := l.plainURL(key, f.URL, "https", "ssh")
	switch {
	case u == nil:
		return
	case strings.Trim(u.Path, "/") == "":
		l.fault(key, "names no repository", "add its path after the host")
	case u.Scheme == "ssh" && u.User == nil:
		l.fault(key, "names no user", "write it like ssh://git@HOST/PATH")
	}
	f.URL = u.String()
	l.checkGitLogin(f)
}

func (l *loader) checkGitLogin(f *Flux) {
	unused, scheme := []string{"deploy-key", "known-hosts"}, "an ssh"
	if f.OverSSH() {
		unused, scheme = []string{"username", "password"}, "an https"
	} else if f.Username != "" && !l.given(fluxKey+".password") {
		l.fault(fluxKey+".password", "is missing, though there is a username", "add it")
	}
	for _, name := range unused {
		if l.given(child(fluxKey, name)) {
			l.fault(child(fluxKey, name), "goes only with "+scheme+" url", "remove it, or change the url")
		}
	}
	f.Username = cmp.Or(f.Username, "git")
}
