package operator

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

// approveTimeout covers the removal of a dead etcd member.
const approveTimeout = 5 * time.Minute

// Approval is a waiting machine as it is put to the operator.
type Approval struct {
	protocol.Applicant
	Server protocol.Peer
}

// PlanApproval changes nothing. A Node stays Ready for a while after its machine has died, and this waits that out.
func (o *Operator) PlanApproval(ctx context.Context, name string, tell func(string)) (a Approval, err error) {
	a.Server, err = o.Server(ctx)
	if err != nil {
		return a, err
	}
	asked := protocol.Applicant{Name: name}
	a.Applicant, err = protocol.GetApproval.Call(ctx, o.Credential, a.Server, asked)
	if protocol.Refused(err) {
		o.awaitNotReady(ctx, a.Server.Holder.ClusterID, name, tell)
		a.Applicant, err = protocol.GetApproval.Call(ctx, o.Credential, a.Server, asked)
	}
	return a, hint.With(err, "see which machines wait with `prole-image status`")
}

// awaitNotReady returns at once unless the member is Ready, and yet does not answer.
func (o *Operator) awaitNotReady(ctx context.Context, clusterID, name string, tell func(string)) {
	told := false
	_ = until(ctx, 2*stillReady, func(ctx context.Context) error {
		c, _ := o.lookFor(ctx, clusterID, named(name)) // the caller's next request reports a failure
		if !c.member(name).Ready || c.machine(name) != nil {
			return nil
		}
		if !told {
			tell(fmt.Sprintf("Waiting for Kubernetes to notice that the earlier %s is gone", name))
			told = true
		}
		return errors.New("it is still Ready")
	})
}

// Approve gives the name to the machine of the plan, and to no later one.
func (o *Operator) Approve(ctx context.Context, a Approval) error {
	if _, err := protocol.Approve.CallWithin(ctx, approveTimeout, o.Credential, a.Server, a.Applicant); err != nil {
		return fmt.Errorf("approve %s: %w", a.Name, err)
	}
	return nil
}
