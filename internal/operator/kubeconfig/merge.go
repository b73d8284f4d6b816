package kubeconfig

import (
	"context"
	"fmt"
	"slices"

	"k8s.io/client-go/tools/clientcmd"

	"github.com/prole-image/prole-image/internal/lib/hint"
)

// Paths returns the files that kubectl reads, in its order: those in KUBECONFIG, or else ~/.kube/config.
func Paths() []string {
	paths := clientcmd.NewDefaultClientConfigLoadingRules().Precedence
	return slices.DeleteFunc(paths, func(path string) bool { return path == "" })
}

// Merged says what Merge did.
type Merged struct {
	Path string
	// Current is the context that kubectl now uses.
	Current string
	// Tightened is true if others could read the file before.
	Tightened bool
	// Switched is true if the entry trusted another certificate authority before.
	Switched bool
}

// Merge adds l to one of paths, which kubectl reads as one config, or renews it there.
// It becomes the current context only if there is none.
func (l *Login) Merge(ctx context.Context, paths []string) (Merged, error) {
	files := make([]*file, len(paths))
	for i, path := range paths {
		f, err := read(path)
		if err != nil {
			return Merged{}, err
		}
		files[i] = f
	}
	l.keepName(files)
	i := l.choose(files)
	if i < 0 {
		return Merged{}, hint.With(fmt.Errorf("%q names no file that can hold a kubeconfig", paths), elsewhere)
	}
	unlock, err := lock(ctx, paths[i])
	if err != nil {
		return Merged{}, err
	}
	defer unlock()
	// Until the lock was taken, kubectl could change it.
	files[i], err = read(paths[i])
	if err != nil {
		return Merged{}, err
	}

	target := files[i]
	if old := target.config.Contexts[l.Context]; old != nil && old.Cluster != l.clusterName {
		err := fmt.Errorf("%s has a context %s already, for another cluster", target.path, l.Context)
		return Merged{}, hint.With(err,
			"choose another name with --context, or remove that one with `kubectl config delete-context %s`", l.Context)
	}
	before := target.config.Clusters[l.clusterName]
	switched := before != nil && !slices.Equal(before.CertificateAuthorityData, l.cluster.CertificateAuthorityData)
	l.addTo(target.config)
	current := slices.IndexFunc(files, func(f *file) bool { return f.config.CurrentContext != "" })
	if current < 0 {
		current, target.config.CurrentContext = i, l.Context
	}
	return Merged{target.path, files[current].config.CurrentContext, target.exposed(), switched}, target.write()
}

// keepName renews the entries that were made under an earlier cluster key, so that every context on them works again.
func (l *Login) keepName(files []*file) {
	for _, f := range files {
		if old := f.config.Contexts[l.Context]; old != nil {
			if slices.Contains(l.earlierNames, old.Cluster) {
				l.clusterName = old.Cluster
			}
			return
		}
	}
}

// choose returns the file to change, or -1. The first file that defines a name wins, so
// one that has any of l's comes first. The rest is the rule of `kubectl config`.
func (l *Login) choose(files []*file) int {
	if i := slices.IndexFunc(files, func(f *file) bool {
		return f.config.Contexts[l.Context] != nil || f.config.Clusters[l.clusterName] != nil ||
			f.config.AuthInfos[l.userName()] != nil
	}); i >= 0 {
		return i
	}
	last := -1
	for i, f := range files {
		if f.info == nil {
			last = i
		} else if f.info.Mode().IsRegular() {
			return i
		}
	}
	return last
}
