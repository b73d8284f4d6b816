package debian

import (
	"context"
	"fmt"
)

// Base returns the path of the raw image, and makes it first if the cache has none.
func Base(ctx context.Context, o Options) (string, error) {
	label := fmt.Sprintf("Debian %s for %s", suite, o.flavour().arch)
	return o.Cache.Entry(ctx, "debian", o.key(), label, func(path string) error {
		if o.Log != nil {
			fmt.Fprintf(o.Log, "Making %s. This takes minutes, once; later builds use the cache.\n", label)
		}
		return build(ctx, o, path)
	})
}
