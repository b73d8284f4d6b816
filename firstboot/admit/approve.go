package admit

import (
	"context"
	"fmt"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/prole-image/prole-image/discovery"
	"github.com/prole-image/prole-image/internal/config"
	"github.com/prole-image/prole-image/internal/kube"
)

// Applicant describes the machine that waits under a name.
func (d *Desk) Applicant(ctx context.Context, name string) (discovery.Applicant, error) {
	rec, err := load[nodeRecord](ctx, d.Client, nodeRecordName(name))
	if err != nil {
		return discovery.Applicant{}, err
	}
	waiting := rec.Value.Waiting
	if waiting == nil {
		return discovery.Applicant{}, fmt.Errorf("no machine waits for approval under the name %s", name)
	}
	node, err := d.node(ctx, name)
	if node != nil && kube.Holds(node, "Ready") {
		return discovery.Applicant{}, fmt.Errorf("the Node %s is Ready, so another machine seems to be using the name; "+
			"if that one has only just been powered off, try again in a minute", name)
	}
	return discovery.Applicant{Name: name, Key: waiting.Key, Role: waiting.Role, Replaces: node != nil}, err
}

// Approve gives the name to the applicant that the operator was shown, and to no later one.
func (d *Desk) Approve(ctx context.Context, shown discovery.Applicant) error {
	now, err := d.Applicant(ctx, shown.Name)
	if err != nil {
		return err
	}
	if now.Key != shown.Key || now.Role != shown.Role {
		return fmt.Errorf("another machine has since asked for the name %s; nothing was changed", shown.Name)
	}
	if now.Replaces {
		// With the Node, k3s deletes its password and removes its etcd member.
		if err := d.deleteNode(ctx, now.Name); err != nil {
			return fmt.Errorf("delete the old Node %s: %w", now.Name, err)
		}
	}
	return retry(ctx, func() error {
		role := now.Role
		if role != config.RoleAgent {
			if seated, err := d.reseat(ctx, holder{now.Name, now.Key}, role == config.RoleServer); err != nil {
				return err
			} else if seated {
				role = config.RoleServer
			}
		}
		return d.bind(ctx, now.Name, now.Key, role)
	})
}

func (d *Desk) deleteNode(ctx context.Context, name string) error {
	if err := d.Client.DeleteNode(ctx, name); err != nil && !apierrors.IsNotFound(err) {
		return err
	}
	for {
		if node, err := d.node(ctx, name); node == nil {
			return err
		}
		time.Sleep(500 * time.Millisecond)
	}
}
