package election

import (
	"math/bits"
	"strings"
	"testing"
	"unicode"
)

// votersOf has a voter for each letter. A capital is one that is up.
func votersOf(servers string) (voters []Voter) {
	for _, r := range servers {
		voters = append(voters, Voter{string(unicode.ToLower(r)), unicode.IsUpper(r)})
	}
	return voters
}

func TestWithout(t *testing.T) {
	// The one to go is always a.
	for servers, want := range map[string]struct {
		loss Loss
		down string
	}{
		"A": {Last, ""}, "AB": {Needed, ""}, "Ab": {Breaks, "b"},
		"ABC": {Safe, ""}, "aBC": {Safe, ""}, "ABc": {Breaks, "c"},
		"ABCd": {Needed, "d"}, "ABCDe": {Safe, "e"}, "ABCde": {Breaks, "de"},
		"aBCDe": {Safe, "e"}, "BC": {Safe, ""}, "B": {Safe, ""},
	} {
		if loss, down := Without(votersOf(servers), "a"); loss != want.loss || strings.Join(down, "") != want.down {
			t.Errorf("%s: got %d with %q down, want %v", servers, loss, down, want)
		}
	}
}

func TestMayStop(t *testing.T) {
	for servers, want := range map[string]string{
		"": "", "A": "", "ABC": "", "aBC": "", "BC": "", "ABCD": "", "ABCDe": "",
		"AB": "two voters", "ABc": "as c is down", "ABCd": "as d is down", "ABCde": "as d and e are down",
	} {
		err := MayStop(votersOf(servers), "a")
		if (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", servers, err, want)
		}
	}
}

// Every cluster of up to seven voters, with every set of them down.
func TestWhatIsAllowedLeavesAMajority(t *testing.T) {
	for size := 2; size <= 7; size++ {
		for set := range 1 << size {
			voters, others := make([]Voter, size), bits.OnesCount(uint(set>>1))
			for i := range voters {
				voters[i] = Voter{string(rune('a' + i)), set>>i&1 == 1}
			}
			if stops := MayStop(voters, "a") == nil; stops != (2*others > size) {
				t.Errorf("%v: a may stop is %t", voters, stops)
			}
			if leaves := MayRemove(voters, "a") == nil; leaves != (2*others > size-1) {
				t.Errorf("%v: a may be removed is %t", voters, leaves)
			}
		}
	}
}
