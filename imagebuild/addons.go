package imagebuild

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"strings"

	"github.com/prole-image/prole-image/internal/image/addons"
	"github.com/prole-image/prole-image/internal/provision/draft"
	"github.com/prole-image/prole-image/internal/shared/addonfile"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

// renderAddons comes before the base, whose download takes far longer than finding a fault here.
func (b *build) renderAddons(ctx context.Context) error {
	if !b.Role.MayServe() {
		return nil
	}
	result, err := addons.Render(ctx, addons.Options{
		Project: b.Project, Client: b.Client, Cache: b.Cache, Log: b.Log, Update: b.Update, DryRun: b.DryRun,
	})
	if err != nil {
		return err
	}
	if result.Bundle != nil {
		b.addons = []plan.Change{plan.WriteSecret(addonfile.Path, result.Bundle, "the add-ons")}
	}
	b.warn(result.Warnings...)
	if b.Role == config.RoleAuto && len(result.Secrets) > 0 {
		b.warn(fmt.Sprintf("any machine of role auto may become a server, so each carries the secrets of %s; "+
			"an image built with --role agent has none of them", strings.Join(result.Secrets, ", ")))
	}
	return nil
}

// AddonReport is one add-on that an image carries.
type AddonReport struct {
	Name    string `json:"name"`
	Secrets bool   `json:"secrets"`
}

func inspectAddons(tree plan.Tree) (list []AddonReport, err error) {
	data, err := tree.ReadFile(draft.Name(addonfile.Path))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	r, err := addonfile.Open(bytes.NewReader(data))
	if err != nil {
		return nil, err
	}
	for _, a := range r.Addons {
		list = append(list, AddonReport{a.Name, a.Secret})
	}
	return list, nil
}
