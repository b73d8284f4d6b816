package addons

import (
	"context"
	"slices"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/prole-image/prole-image/internal/node/kube"
	"github.com/prole-image/prole-image/internal/shared/addonfile"
)

// compare reads the cluster's record, and the index of the bundle at path. A missing one is empty.
func compare(ctx context.Context, client *kube.Client, path string) (*record, *addonfile.Index, error) {
	index, err := readIndex(path)
	if err != nil {
		return nil, nil, err
	}
	r, err := loadRecord(ctx, client)
	if apierrors.IsNotFound(err) {
		return noRecord(), index, nil
	}
	return r, index, err
}

// Changes says what Replace would do.
func Changes(ctx context.Context, client *kube.Client, path string) (changes []string, err error) {
	r, index, err := compare(ctx, client, path)
	if err != nil {
		return nil, err
	}
	if index == nil {
		index = &addonfile.Index{}
	}
	for _, a := range index.Addons {
		if before := r.find(a.Name); before == nil {
			changes = append(changes, "install the add-on "+a.Name)
		} else if before.Digest != a.Digest {
			changes = append(changes, "patch the objects of the add-on "+a.Name+", over any changes to the same fields")
		}
	}
	for _, p := range r.Addons {
		if !slices.ContainsFunc(index.Addons, func(a addonfile.Addon) bool { return a.Name == p.Name }) {
			changes = append(changes, "forget the add-on "+p.Name+"; its objects stay until you delete them")
		}
	}
	return changes, nil
}

// Replace makes the bundle at path the cluster's, or with no file there, leaves it with none. An add-on that is the same keeps its progress.
func Replace(ctx context.Context, client *kube.Client, path string) error {
	for {
		r, index, err := compare(ctx, client, path)
		switch {
		case err != nil:
		case index == nil && r.ID != "":
			err = (&record{object: r.object}).swap(ctx, client)
		case index != nil && r.ID != index.ID:
			_, err = store(ctx, client, path, index, r)
		}
		if ctx.Err() != nil || !apierrors.IsConflict(err) && !apierrors.IsAlreadyExists(err) {
			return err
		}
	}
}
