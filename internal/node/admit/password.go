package admit

import (
	"context"

	"github.com/prole-image/prole-image/internal/shared/trust"
)

// ForgetPassword is for a member that has lost its node password. Its key proves the name in that one's place.
func (d *Server) ForgetPassword(ctx context.Context, caller trust.Holder) error {
	if err := d.IsMember(ctx, caller); err != nil {
		return err
	}
	return d.Client.Delete(ctx, passwordRef(caller.Name))
}
