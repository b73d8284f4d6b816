package addons

import (
	"cmp"
	"context"
	"slices"

	"github.com/prole-image/prole-image/internal/node/kube"
	"github.com/prole-image/prole-image/internal/shared/addonfile"
)

// compare reads the cluster's record, and the index of the bundle at path. A missing one is empty.
func compare(ctx context.Context, client *kube.Client, path string) (*kube.Record[record], *addonfile.Index, error) {
	index, err := readIndex(path)
	if err != nil {
		return nil, nil, err
	}
	stored, err := kube.Load[record](ctx, client, recordName)
	return stored, cmp.Or(index, &addonfile.Index{}), err
}

// Changes says what Replace would do.
func Changes(ctx context.Context, client *kube.Client, path string) (changes []string, _ error) {
	stored, index, err := compare(ctx, client, path)
	if err != nil {
		return nil, err
	}
	for _, a := range index.Addons {
		if before := stored.Value.find(a.Name); before == nil {
			changes = append(changes, "install the add-on "+a.Name)
		} else if before.Digest != a.Digest {
			changes = append(changes, "patch the objects of the add-on "+a.Name+", over any changes to the same fields")
		}
	}
	for _, p := range stored.Value.Addons {
		if !slices.ContainsFunc(index.Addons, func(a addonfile.Addon) bool { return a.Name == p.Name }) {
			changes = append(changes, "forget the add-on "+p.Name+"; its objects stay until you delete them")
		}
	}
	return changes, nil
}

// Replace makes the bundle at path the cluster's, or with no file there, leaves it with none.
// An add-on that is the same keeps its progress.
func Replace(ctx context.Context, client *kube.Client, path string) error {
	return kube.Retry(func() error {
		stored, index, err := compare(ctx, client, path)
		switch {
		case err != nil || stored.Value.ID == index.ID:
			return err
		case index.ID == "":
			stored.Value = record{}
			return stored.Swap(ctx)
		}
		return store(ctx, client, path, index, stored)
	})
}
