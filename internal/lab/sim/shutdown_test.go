//go:build linux

package sim

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/prole-image/prole-image/internal/operator"
	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

const keptSnapshot = "/var/lib/rancher/k3s/prole-shutdown.tar.gz"

func awaitOff(w *World, within time.Duration, machines ...*Machine) {
	w.Await("the machines are off", within, func() error {
		if i := slices.IndexFunc(machines, (*Machine).On); i >= 0 {
			return fmt.Errorf("%s is on", machines[i])
		}
		return nil
	})
}

func wantSaid(w *World, said string, texts ...string) {
	for _, text := range texts {
		if !strings.Contains(said, text) {
			w.Failf("%q is not in %q", text, said)
		}
	}
}

func TestShutdownLeavesPodsInPlaceAndAllReturn(t *testing.T) {
	for _, servers := range []int{1, 3} {
		t.Run(fmt.Sprint(servers, " servers"), func(t *testing.T) {
			joined(t, servers, 2, func(w *World, all []*Machine) {
				c, last := all[0].K3s.Cluster(), all[len(all)-1]
				c.AddPod("held", last.Name, 8*time.Second, true)
				c.AddPod("free", all[0].Name, 8*time.Second, false)
				cordon := func(on bool) {
					c.ChangeNode(last.Name, func(n *corev1.Node) { n.Spec.Unschedulable = on })
				}
				cordon(true)
				w.Must(w.Owner.ShutDown(io.Discard))
				awaitOff(w, 20*time.Second, all...)
				for _, m := range all {
					if !c.Node(m.Name).Spec.Unschedulable {
						w.Failf("%s was not cordoned", m)
					}
					if m.get().holder.IsServer() && m.get().offAt.Before(last.get().offAt) {
						w.Failf("%s went off before an agent", m)
					}
				}
				for _, m := range slices.Backward(all) {
					m.PowerOn()
					w.Sleep(40 * time.Second)
				}
				w.AwaitJoined(all...)
				w.Sleep(time.Minute)
				for _, m := range all {
					if cordoned := c.Node(m.Name).Spec.Unschedulable; cordoned != (m == last) {
						w.Failf("%s is cordoned: %v", m, cordoned)
					}
					if kept := m.ReadFile(keptSnapshot) != nil; kept != m.get().holder.IsServer() {
						w.Failf("%s has a snapshot: %v", m, kept)
					}
				}
				pods := c.Pods()
				if len(pods) != 2 || pods[0].DeletionTimestamp != nil || pods[1].DeletionTimestamp != nil {
					w.Failf("a pod was evicted: %v", pods)
				}
				if lock := record[stopLock](c, "prole-stop-lock"); lock.Server != "" {
					w.Failf("the lock has outlived the return: %+v", lock)
				}
				cordon(false)
			})
		})
	}
}

func TestShutdownFinishesWithout(t *testing.T) {
	for name, lose := range map[string]func(w *World, leader *Machine, all []*Machine){
		"its caller": func(*World, *Machine, []*Machine) {},
		"its leader": func(_ *World, leader *Machine, _ []*Machine) { leader.PowerCut() },
		"the switch": func(w *World, _ *Machine, _ []*Machine) { w.SetLoss(1) },
		"the leader's program": func(_ *World, leader *Machine, _ []*Machine) {
			leader.get().boot.restart("prole-firstboot.service")
		},
	} {
		t.Run(name, func(t *testing.T) {
			joined(t, 3, 1, func(w *World, all []*Machine) {
				ctx, interrupt := context.WithCancel(w.ctx)
				defer interrupt()
				var leader *Machine
				_ = w.Owner.Within(ctx).ShutDown(writerFunc(func(line string) {
					if strings.HasPrefix(line, "Taking a snapshot") {
						leader = all[slices.IndexFunc(all, func(m *Machine) bool {
							return strings.Contains(strings.Join(w.Trace(), "\n"), fmt.Sprintf("%-6s leading", m))
						})]
						interrupt()
					}
				}))
				lose(w, leader, all)
				awaitOff(w, 2*time.Minute, all...)
			})
		})
	}
}

type writerFunc func(string)

func (f writerFunc) Write(p []byte) (int, error) {
	f(string(p))
	return len(p), nil
}

func TestUPSGoesOnPast(t *testing.T) {
	for name, tc := range map[string]struct {
		before func(w *World, servers []*Machine, agent *Machine)
		says   string
	}{
		"a silent node": {func(_ *World, _ []*Machine, agent *Machine) { agent.PowerCut() }, "does not answer"},
		"a lost quorum": {func(w *World, servers []*Machine, _ *Machine) {
			servers[1].PowerCut()
			servers[2].PowerCut()
			w.Sleep(2 * time.Minute)
		}, "no snapshot was taken"},
		"a held lock": {func(w *World, servers []*Machine, _ *Machine) {
			w.Sleep(time.Minute)
			w.Must(w.Second.Do("lock", func(ctx context.Context, op *operator.Operator) error {
				p, err := op.Server(ctx)
				stop := protocol.Stop{Server: servers[1].Name, Why: "a reboot", For: time.Hour}
				answer, callErr := protocol.LockStop.Call(ctx, op.Credential, p, stop)
				return errors.Join(err, callErr, answer.Err())
			}))
			wantSaid(w, fmt.Sprint(w.Owner.ShutDown(io.Discard)), "nothing was shut down", "--force")
			w.Sleep(time.Minute)
			w.Must(servers[0].Joined())
		}, "has the lock for a reboot"},
		"a node without its disk": {func(w *World, _ []*Machine, agent *Machine) {
			agent.PowerCut()
			agent.SetDisk(Pulled)
			agent.PowerOn()
			w.AwaitBlocked(agent, reason.DataDiskMissing)
		}, "Powering off"},
		"a stuck node": {func(w *World, _ []*Machine, agent *Machine) {
			agent.Stick(3 * time.Minute)
			w.Sleep(10 * time.Second)
		}, "busy with other work"},
		"its own program being stopped": {func(_ *World, servers []*Machine, _ *Machine) {
			servers[0].get().boot.stop("prole-firstboot.service")
		}, "without the node's program"},
	} {
		t.Run(name, func(t *testing.T) {
			joined(t, 3, 1, func(w *World, all []*Machine) {
				tc.before(w, all[:3], all[3])
				defer w.allowQuorumLoss()()
				var said strings.Builder
				began := time.Now()
				w.Must(all[0].ShutDownCluster(&said))
				if took := time.Since(began); took > 90*time.Second {
					w.Failf("it took %v", took)
				}
				wantSaid(w, said.String(), tc.says)
				awaitOff(w, 3*time.Minute, all...)
			})
		})
	}
}

func TestUPSTellsEveryServer(t *testing.T) {
	joined(t, 3, 1, func(w *World, all []*Machine) {
		if all[3].ShutDownCluster(io.Discard) == nil {
			w.Failf("an agent leads a shutdown")
		}
		var waits []func() error
		for _, m := range all[:3] {
			waits = append(waits, w.Go(func() error { return m.ShutDownCluster(io.Discard) }))
			w.Sleep(2 * time.Second)
		}
		for _, wait := range waits {
			w.Must(wait())
		}
		awaitOff(w, 20*time.Second, all...)
	})
}

func TestShutdownOfOneNodeDrainsAndKeepsTheQuorum(t *testing.T) {
	joined(t, 3, 1, func(w *World, all []*Machine) {
		c := all[0].K3s.Cluster()
		c.AddPod("web", all[1].Name, 8*time.Second, false)
		w.Must(w.Owner.PowerOff(all[1]))
		awaitOff(w, 20*time.Second, all[1])
		if lock := record[stopLock](c, "prole-stop-lock"); len(c.Pods()) > 0 || lock.Server != "" {
			w.Failf("%d pods are left, and the lock is %+v", len(c.Pods()), lock)
		}
		wantSaid(w, fmt.Sprint(w.Owner.PowerOff(all[2])), "would lose its quorum")
		w.Must(w.Owner.PowerOff(all[3]))
		w.Must(w.Owner.Forced().PowerOff(all[2]))
		awaitOff(w, 20*time.Second, all[1:]...)
	})
}

func TestShutdownOfOneNodeOutlastsItsProgram(t *testing.T) {
	joined(t, 1, 1, func(w *World, all []*Machine) {
		all[0].K3s.Cluster().AddPod("held", all[1].Name, time.Second, true)
		wait := w.Go(func() error { return w.Owner.PowerOff(all[1]) })
		w.Sleep(time.Minute)
		all[1].get().boot.restart("prole-firstboot.service")
		_ = wait() // it has lost its answer
		awaitOff(w, 2*time.Minute, all[1])
	})
}

func TestUPSDuringAnUpdate(t *testing.T) {
	for name, inDpkg := range map[string]bool{"lets dpkg end": true, "lets no dpkg begin": false} {
		t.Run(name, func(t *testing.T) {
			joined(t, 3, 1, func(w *World, all []*Machine) {
				updating, release := all[1], w.PublishKernel()
				ctx, hangUp := context.WithCancel(w.ctx)
				wait := w.Go(func() error { return w.Owner.Within(ctx).Update(updating.Name) })
				w.Await("the install is under way", time.Hour, func() error {
					if inDpkg {
						return updating.insideDpkg()
					}
					if !strings.Contains(string(updating.ReadFile("/run/prole/update-request.json")), `"install"`) {
						return errors.New("none has been asked for")
					}
					return nil
				})
				defer w.allowQuorumLoss()()
				var said strings.Builder
				w.Must(all[0].ShutDownCluster(&said))
				wantSaid(w, said.String(), "has the lock for an update")
				awaitOff(w, 2*time.Minute, all...)
				hangUp()
				_ = wait() // it has lost its node
				w.Must(updating.checkUpdated())
				if installed := string(updating.ReadFile(dpkgStatus)) == release; installed != inDpkg {
					w.Failf("the kernel is installed: %v", installed)
				}
			})
		})
	}
}

func TestUPSLeadsByItselfIfTheProgramEndsBeforeAnyHasHeard(t *testing.T) {
	joined(t, 3, 1, func(w *World, all []*Machine) {
		defer w.allowQuorumLoss()()
		var said strings.Builder
		wait := w.Go(func() error { return all[0].ShutDownCluster(&said) })
		for !strings.Contains(strings.Join(w.Trace(), "\n"), "leading a shutdown") {
			time.Sleep(time.Millisecond)
		}
		all[0].get().boot.stop("prole-firstboot.service")
		w.Must(wait())
		wantSaid(w, said.String(), "without the node's program")
		awaitOff(w, 2*time.Minute, all...)
	})
}

// An agent's reboot, as after its update, takes no lock. So only the agent itself can refuse it.
func TestNoAgentIsRebootedOutOfAShutdown(t *testing.T) {
	joined(t, 1, 1, func(w *World, all []*Machine) {
		all[0].Stick(time.Minute) // which holds the agent back
		w.Sleep(10 * time.Second)
		wait := w.Go(func() error { return all[0].ShutDownCluster(io.Discard) })
		w.Sleep(5 * time.Second)
		wantError(w, w.Owner.Reboot(all[1]), "powering off")
		w.Must(wait())
		awaitOff(w, time.Minute, all...)
	})
}
