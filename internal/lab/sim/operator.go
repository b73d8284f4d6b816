//go:build linux

package sim

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"sync"
	"time"

	"filippo.io/age"

	"github.com/prole-image/prole-image/internal/operator"
	"github.com/prole-image/prole-image/internal/project"
	"github.com/prole-image/prole-image/internal/project/lock"
	"github.com/prole-image/prole-image/internal/shared/backup/seal"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/revision"
	"github.com/prole-image/prole-image/internal/shared/trust"
)

// Laptop is an operator with a copy of the project. Each command does what the CLI's does, and returns when that would.
type Laptop struct {
	w    *World
	name string
	cred *trust.Credential
	ctx  context.Context
	// force is --force, and maxUnavailable --max-unavailable.
	force          bool
	maxUnavailable int
}

var operatorCredential = memo(func(name string) (*trust.Credential, error) {
	key, err := clusterKey()
	switch {
	case err != nil:
		return nil, err
	case name == trust.Owner:
		return key.OperatorCredential()
	}
	return key.AddOperator(name)
})

func (w *World) newLaptop(name string) *Laptop {
	cred, err := operatorCredential(name)
	w.Must(errors.Join(err, os.Mkdir(filepath.Join(w.dir, name), 0o755)))
	return &Laptop{w: w, name: name, cred: cred, ctx: w.ctx}
}

// Forced returns the same operator, who adds --force.
func (l Laptop) Forced() *Laptop {
	l.force = true
	return &l
}

// Within returns the same operator, who presses Ctrl-C when ctx ends.
func (l Laptop) Within(ctx context.Context) *Laptop {
	l.ctx = ctx
	return &l
}

// commandTimeout is --timeout.
const commandTimeout = 3 * time.Minute

func (l *Laptop) rolling() operator.Rolling {
	return operator.Rolling{Timeout: commandTimeout, Force: l.force, MaxUnavailable: l.maxUnavailable, Tell: l.tell}
}

func (l *Laptop) tell(text string) { l.w.log(l.name, "%s", text) }

// Config is the project's, which both operators have.
func (w *World) Config() Config {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.config
}

// Do runs a command, as a new process would.
func (l *Laptop) Do(name string, run func(context.Context, *operator.Operator) error) error {
	dir := filepath.Join(l.w.dir, l.name)
	cfg, cfgErr := parseConfig(l.w.Config())
	key, keyErr := clusterKey()
	locked, lockErr := lock.Load(filepath.Join(dir, lock.FileName))
	if err := errors.Join(cfgErr, keyErr, lockErr); err != nil {
		l.w.Failf("open the project: %v", err)
		return err
	}
	p := &project.Project{ConfigPath: filepath.Join(dir, project.DefaultConfig), Config: cfg, Key: key, Lock: locked}
	op := operator.New(p, l.cred, nil)
	op.Network, op.Interfaces = port{w: l.w}, func() ([]net.Interface, error) { return nil, nil }
	op.HintFile = filepath.Join(dir, "addresses.json")
	op.SeenAlone = func(id string) {
		locked.ClusterID = id
		_ = locked.Save() // the CLI only warns
	}
	if l.force {
		name += " --force"
		defer l.w.allowQuorumLoss()()
	}
	l.tell("$ " + name)
	err := run(l.ctx, op)
	l.tell(fmt.Sprintf("%s has ended: %v", name, cmp.Or(err, errors.New("ok"))))
	return err
}

// Status is `status`.
func (l *Laptop) Status() (report operator.Report, err error) {
	err = l.Do("status", func(ctx context.Context, op *operator.Operator) (err error) {
		report, err = op.Report(ctx)
		return err
	})
	return report, err
}

// Reboot is `reboot NODE`.
func (l *Laptop) Reboot(m *Machine) error {
	return l.Do("reboot "+m.Name, func(ctx context.Context, op *operator.Operator) error {
		return op.Reboot(ctx, m.Addr.String(), l.rolling())
	})
}

// RebootAll is `reboot --all`.
func (l *Laptop) RebootAll() error {
	return l.Do("reboot --all", func(ctx context.Context, op *operator.Operator) error {
		return op.RebootAll(ctx, l.rolling())
	})
}

// Install is `install NODE`.
func (l *Laptop) Install(m *Machine) error {
	return l.Do("install "+m.Name, func(ctx context.Context, op *operator.Operator) error {
		p, err := op.Machine(ctx, m.Name)
		if err != nil {
			return err
		}
		return op.Install(ctx, p, protocol.Disk{Name: "sdb"}, l.rolling())
	})
}

// RotateToken is `token rotate`.
func (l *Laptop) RotateToken() error {
	return l.Do("token rotate", func(ctx context.Context, op *operator.Operator) error {
		_, err := op.RotateToken(ctx, l.rolling())
		return err
	})
}

// Remove is `remove NODE`.
func (l *Laptop) Remove(m *Machine) error {
	return l.Do("remove "+m.Name, func(ctx context.Context, op *operator.Operator) error {
		r, err := op.PlanRemoval(ctx, protocol.Removal{Name: m.Name, Force: l.force})
		if err != nil {
			return err
		}
		ended := l.w.noteRemoval(r.Server.Holder.ClusterID, m.Name)
		err = op.Remove(ctx, r, l.tell)
		ended(err)
		return err
	})
}

// Approve is `approve NODE`.
func (l *Laptop) Approve(m *Machine) error {
	return l.Do("approve "+m.Name, func(ctx context.Context, op *operator.Operator) error {
		a, err := op.PlanApproval(ctx, m.Name, l.tell)
		if err != nil {
			return err
		}
		l.w.noteApproval(a.Server.Holder.ClusterID, m.Name)
		return op.Approve(ctx, a)
	})
}

// Apply edits the config, and runs `apply --overwrite --yes`.
func (l *Laptop) Apply(edit func(*Config)) error {
	l.w.note(func() { edit(&l.w.config) })
	return l.apply(l.w.Config())
}

// ApplyBad is Apply with a setting at which k3s exits, and which the operator then deletes.
func (l *Laptop) ApplyBad() error {
	c := l.w.Config()
	c.Bad = true
	return l.apply(c)
}

func (l *Laptop) apply(c Config) error {
	return l.Do(fmt.Sprintf("apply %+v", c), func(ctx context.Context, op *operator.Operator) error {
		cfg, err := parseConfig(c)
		if err != nil {
			return err
		}
		portable, err := cfg.Portable(func(config.File) (string, error) { return "", errors.ErrUnsupported })
		if err != nil {
			return err
		}
		a, err := op.StartApply(ctx, "")
		if err != nil {
			return err
		}
		if err := a.Preview(ctx, revision.Content{Config: portable}, operator.Files{}); err != nil || !a.Needed() {
			return err
		}
		if err := a.KeepsQuorum(ctx, l.rolling()); err != nil {
			return err
		}
		return a.Run(ctx, l.rolling())
	})
}

var backupKey = sync.OnceValues(age.GenerateX25519Identity)

// Backup is `backup`. It returns the file as Restore needs it.
func (l *Laptop) Backup() (saved operator.Saved, err error) {
	err = l.Do("backup", func(ctx context.Context, op *operator.Operator) error {
		key, err := backupKey()
		if err != nil {
			return err
		}
		to, toErr := seal.Recipients([]string{key.Recipient().String()})
		server, serverErr := op.Server(ctx)
		if err := cmp.Or(toErr, serverErr); err != nil {
			return err
		}
		path := filepath.Join(l.w.dir, l.name, fmt.Sprint("backup-", time.Now().UnixNano()))
		if _, err := op.Backup(ctx, server, path, to); err != nil {
			return err
		}
		saved, err = operator.ReadBackup(path, seal.Key{key})
		return err
	})
	return saved, err
}

// Restore is `restore FILE NODE`.
func (l *Laptop) Restore(saved operator.Saved, m *Machine) error {
	return l.Do("restore on "+m.Name, func(ctx context.Context, op *operator.Operator) error {
		r, err := op.PlanRestore(ctx, saved, m.Name)
		if err != nil {
			return err
		}
		l.w.noteRestore(saved.ClusterID())
		if err := op.Restore(ctx, r); err != nil {
			return err
		}
		return op.AwaitRestored(ctx, r, commandTimeout)
	})
}
