package election

import (
	"fmt"
	"strings"

	"github.com/prole-image/prole-image/internal/lib/hint"
)

type Voter struct {
	Name string
	Up   bool
}

// Loss is what becomes of etcd without one of its servers.
type Loss int

// The losses, mildest first.
const (
	// Safe means that the others have a quorum even while the server still counts as a member.
	Safe Loss = iota
	// Needed means that they have one only once it has left, so it must run until then.
	Needed
	// Breaks means that they would have none.
	Breaks
	// Last means that there are no others.
	Last
)

// Without weighs the removal of a server, and names the others that are down.
func Without(voters []Voter, name string) (loss Loss, down []string) {
	up := 0
	for _, v := range voters {
		switch {
		case v.Name == name:
		case v.Up:
			up++
		default:
			down = append(down, v.Name)
		}
	}
	switch others := up + len(down); {
	case others == 0:
		return Last, nil
	case up > len(voters)/2:
		return Safe, down
	case up > others/2:
		return Needed, down
	}
	return Breaks, down
}

// MayStop reports why etcd cannot do without a server for a while. The only server may always stop.
func MayStop(voters []Voter, name string) error {
	switch loss, down := Without(voters, name); {
	case loss == Safe, loss == Last:
		return nil
	case len(down) == 0:
		return hint.With(fmt.Errorf("without %s etcd would lose its quorum, as it has two voters", name),
			"add a third server")
	default:
		return hint.With(noQuorum(name, down), "bring %s back first", down[0])
	}
}

// MayRemove is MayStop for a server that leaves etcd, and so lowers the quorum.
func MayRemove(voters []Voter, name string) error {
	switch loss, down := Without(voters, name); loss {
	case Last:
		return fmt.Errorf("%s is the last server, and the cluster would end with it; "+
			"to end it, run `prole-firstboot reset --force` on that machine", name)
	case Breaks:
		return fmt.Errorf("%w; bring %s back, or remove it first", noQuorum(name, down), down[0])
	default:
		return nil
	}
}

func noQuorum(name string, down []string) error {
	verb := "is"
	if len(down) > 1 {
		verb = "are"
	}
	return fmt.Errorf("without %s etcd would lose its quorum, as %s %s down", name, strings.Join(down, " and "), verb)
}
