package election

import (
	"net/netip"
	"slices"
	"time"
)

// Slot is one server's place in a cluster. It stays filled when its server dies.
type Slot struct {
	Name string `json:"name"`
	// Key is the fingerprint of the server's node key. It is empty once the
	// server has been removed, which leaves the slot to the operator to give away.
	Key   string    `json:"key"`
	Taken time.Time `json:"taken,omitzero"`
	// Address is where the server was last up.
	Address netip.Addr `json:"address,omitzero"`
	// K3s is the version that it last ran.
	K3s string `json:"k3s,omitempty"`
}

func (s Slot) Vacant() bool { return s.Key == "" }

// Slots are those of one cluster that have ever been filled.
type Slots []Slot

// Index finds the slot under a name, or returns -1.
func (s Slots) Index(name string) int {
	return slices.IndexFunc(s, func(slot Slot) bool { return slot.Name == name })
}

func (s Slots) Filled() Slots { return slices.DeleteFunc(slices.Clone(s), Slot.Vacant) }

func (s Slots) Names() (all []string) {
	for _, slot := range s {
		all = append(all, slot.Name)
	}
	return all
}

func (s Slots) Keys() (all []string) {
	for _, slot := range s.Filled() {
		all = append(all, slot.Key)
	}
	return all
}

func (s Slots) Addresses() (all []netip.Addr) {
	for _, slot := range s.Filled() {
		if slot.Address.IsValid() {
			all = append(all, slot.Address)
		}
	}
	return all
}

type Outcome int

const (
	Granted   Outcome = iota // the slot is the claimant's, as of now or already
	Queued                   // another server is on its way in
	Contested                // another machine has a slot under this name
	Vacancy                  // the only slot left is the operator's to give
	Full
)

// JoinTimeout is how long a new server holds up the next. It is not for ever,
// since the machine may have died; it keeps its slot even so, as it has the server token.
const JoinTimeout = 20 * time.Minute

// Claim gives who a slot that has never been filled, in a cluster that wants so
// many servers. It returns the slots that the caller is to store by compare-and-swap,
// and for Queued the server that is waited for. voters are the names that vote in etcd.
func (s Slots) Claim(who Slot, servers int, voters []string, now time.Time) (after Slots, o Outcome, ahead string) {
	switch i := s.Index(who.Name); {
	case i >= 0 && s[i].Key == who.Key:
		return s, Granted, ""
	case i >= 0 && !s[i].Vacant():
		return s, Contested, ""
	case i >= 0, len(s) >= servers && slices.ContainsFunc(s, Slot.Vacant):
		return s, Vacancy, ""
	case len(s) >= servers:
		return s, Full, ""
	}
	// etcd takes one new member at a time.
	for _, slot := range s {
		if !slot.Vacant() && !slices.Contains(voters, slot.Name) && now.Sub(slot.Taken) < JoinTimeout {
			return s, Queued, slot.Name
		}
	}
	who.Taken = now
	return append(slices.Clone(s), who), Granted, ""
}
