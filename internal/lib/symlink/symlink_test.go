package symlink

import (
	"errors"
	"fmt"
	"io/fs"
	"syscall"
	"testing"
)

func TestResolve(t *testing.T) {
	links := map[string]string{
		"/lib": "usr/lib", "/usr/lib/abs": "/etc", "/usr/lib/up": "../../../../var", "/loop": "loop", "/0": "end",
	}
	for i := range maxLinks {
		links[fmt.Sprint("/", i+1)] = fmt.Sprint(i)
	}
	for _, c := range []struct {
		name, want string
		keepLast   bool
		err        error
	}{
		{name: ".", want: "/"},
		{name: "lib/x", want: "/usr/lib/x"},
		{name: "/lib/../x", want: "/usr/x"},
		{name: "/lib/abs/x", want: "/etc/x"},
		{name: "/lib/up", want: "/var"},
		{name: "/lib/abs", want: "/usr/lib/abs", keepLast: true},
		{name: "/39", want: "/end"},
		{name: "/40", err: syscall.ELOOP},
		{name: "/loop/x", err: syscall.ELOOP},
		{name: "/secret/x", err: fs.ErrPermission},
	} {
		got, err := Resolve(c.name, func(at string, last bool) (string, error) {
			switch {
			case at == "/secret":
				return "", fs.ErrPermission
			case last && c.keepLast:
				return "", nil
			}
			return links[at], nil
		})
		if got != c.want || !errors.Is(err, c.err) {
			t.Errorf("%s gave %q, %v; want %q, %v", c.name, got, err, c.want, c.err)
		}
	}
}
