//go:build linux

package sim

import (
	"io"
	"slices"
	"time"

	"github.com/prole-image/prole-image/internal/lab/sim/fakek3s"
)

// steps are what an operator does in a history, given a machine to do it to.
var steps = []struct {
	name string
	run  func(op *Laptop, m *Machine, d dice) error
}{
	{"apply a file", func(op *Laptop, _ *Machine, _ dice) error { return op.Apply(func(c *Config) { c.File++ }) }},
	{"apply a setting", func(op *Laptop, _ *Machine, _ dice) error {
		return op.Apply(func(c *Config) { c.Setting++ })
	}},
	{"apply a bad change", func(op *Laptop, _ *Machine, _ dice) error {
		_ = op.ApplyBad() // it is meant to fail
		return nil
	}},
	{"reboot", func(op *Laptop, m *Machine, _ dice) error { return op.Reboot(m) }},
	{"reboot all", func(op *Laptop, _ *Machine, _ dice) error { return op.RebootAll() }},
	{"update", func(op *Laptop, m *Machine, d dice) error {
		op.w.PublishKernel()
		return op.Update(pick(d, []string{"", m.Name}))
	}},
	{"shut down", func(op *Laptop, m *Machine, d dice) error {
		defer op.w.powerOnAgain(d)
		return op.PowerOff(m)
	}},
	{"shut down all", func(op *Laptop, m *Machine, d dice) error {
		defer op.w.powerOnAgain(d)
		if d.oneIn(2) {
			return m.ShutDownCluster(io.Discard)
		}
		return op.ShutDown(io.Discard)
	}},
	{"install", func(op *Laptop, m *Machine, _ dice) error { return op.Install(m) }},
	{"move its data", func(op *Laptop, m *Machine, _ dice) error { return op.Move(m) }},
	{"rotate the token", func(op *Laptop, _ *Machine, _ dice) error { return op.RotateToken() }},
	{"remove", func(op *Laptop, m *Machine, _ dice) error { return op.Remove(m) }},
	{"remove and approve", func(op *Laptop, m *Machine, _ dice) error {
		if err := op.Remove(m); err != nil {
			return err
		}
		time.Sleep(time.Minute)
		return op.Approve(m)
	}},
	{"back up and restore", func(op *Laptop, m *Machine, d dice) error {
		saved, err := op.Backup()
		if err != nil {
			return err
		}
		time.Sleep(d.upTo(time.Minute))
		// A restore that is cut short may have cost a datastore already, so the operator sees it through.
		for tries := 1; ; tries++ {
			if err := op.Restore(saved, m); err == nil || tries == 8 {
				return err
			}
			op = op.Within(op.w.ctx)
			time.Sleep(time.Minute)
		}
	}},
	{"recover", loseAndRecover},
	{"reflash", func(_ *Laptop, m *Machine, _ dice) error {
		m.PowerCut()
		m.Reflash()
		m.PowerOn()
		return nil
	}},
	{"replace a disk", func(op *Laptop, m *Machine, _ dice) error {
		m.PowerCut()
		m.Reflash()
		m.ReplaceDisk()
		m.PowerOn()
		time.Sleep(2 * time.Minute)
		return op.Approve(m)
	}},
}

// faults are what befalls a machine in a history. Each returns what ends it, or nil if the node has to.
var faults = []struct {
	name  string
	begin func(m *Machine, d dice) (end func())
}{
	{"a power cut", func(m *Machine, _ dice) func() {
		m.PowerCut()
		return m.PowerOn
	}},
	{"a power cut of all", func(m *Machine, _ dice) func() {
		each(m.w.Machines(), (*Machine).PowerCut)
		return func() { each(m.w.Machines(), (*Machine).PowerOn) }
	}},
	{"a power cut at a write", func(m *Machine, d dice) func() {
		m.CutAtWrite(1+d.IntN(pick(d, []int{6, 30})), d.upTo(2*time.Minute))
		return nil
	}},
	{"a power cut at a write of any", func(m *Machine, d dice) func() {
		each(m.w.Machines(), func(m *Machine) { m.CutAtWrite(d.IntN(60), d.upTo(time.Minute)) })
		return nil
	}},
	{"a reboot by hand", func(m *Machine, _ dice) func() {
		m.Reboot()
		return nil
	}},
	{"lost packets", func(m *Machine, d dice) func() {
		m.w.SetLoss(pick(d, []float64{0.05, 0.2, 0.4}))
		return func() { m.w.SetLoss(0) }
	}},
	{"a partition", func(m *Machine, d dice) func() {
		others := slices.DeleteFunc(m.w.Machines(), func(other *Machine) bool { return other == m || !d.oneIn(4) })
		m.w.Partition(append(others, m)...)
		return func() { m.w.Partition() }
	}},
	{"a pulled disk", func(m *Machine, d dice) func() { return m.failDisk(pick(d, []Disk{Pulled, PulledCached})) }},
	{"a read-only disk", func(m *Machine, _ dice) func() { return m.failDisk(ReadOnly) }},
	{"a read-only boot disk", func(m *Machine, _ dice) func() {
		m.SetBootDiskReadOnly(true)
		return nil
	}},
	{"a hung k3s", func(m *Machine, d dice) func() {
		m.HangK3s(pick(d, []fakek3s.Part{fakek3s.All, fakek3s.API, fakek3s.Etcd, fakek3s.Kubelet}))
		return nil
	}},
	{"a crash of k3s", func(m *Machine, _ dice) func() {
		m.CrashK3s()
		return nil
	}},
	{"a wrong clock", func(m *Machine, d dice) func() {
		const year = 365 * 24 * time.Hour
		m.PowerCut()
		m.SetClock(RTC, pick(d, []time.Duration{-10 * year, -time.Hour, 5 * time.Minute, time.Hour, 3 * year}))
		m.PowerOn()
		return func() { m.SetClock(NTP, 0) }
	}},
}

func each(machines []*Machine, do func(*Machine)) {
	for _, m := range machines {
		do(m)
	}
}

// failDisk leaves a machine alone that has no data disk.
func (m *Machine) failDisk(how Disk) (end func()) {
	if m.get().disks.data == OnSD {
		return nil
	}
	m.SetDisk(how)
	return func() { m.SetDisk(Healthy) }
}
