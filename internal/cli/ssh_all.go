package cli

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os/exec"
	"slices"
	"strings"
	"sync"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/lib/prompt"
	"github.com/prole-image/prole-image/internal/lib/text"
	"github.com/prole-image/prole-image/internal/operator"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

// runOnAll gives each machine's command the whole of stdin, unless that is a terminal.
func (c sshClient) runOnAll(ctx context.Context, op *operator.Operator, ui *ui, stdin io.Reader) error {
	all, err := op.All(ctx)
	if err != nil {
		return err
	}
	if len(all.Outside) > 0 {
		ui.warn("these are left out, as they are not let into this cluster: " + strings.Join(all.Outside, ", "))
	}
	// Many cannot ask at once, and a machine that dies must not hold up the end.
	c.options = slices.Concat([]string{"BatchMode=yes", "RequestTTY=no"}, c.options,
		[]string{"ConnectTimeout=30", "ServerAliveInterval=15"})
	var (
		running sync.WaitGroup
		output  prefixer
		inputs  []*io.PipeWriter
	)
	failures := make([]error, len(all.Machines))
	for i, machine := range all.Machines {
		input, feed := io.Pipe()
		inputs = append(inputs, feed)
		running.Go(func() {
			defer input.Close()
			failures[i] = c.run(ctx, op, machine, func(session *exec.Cmd) error {
				return output.run(session, nameAmong(all.Machines, i), input, ui)
			})
		})
	}
	go fanOut(stdin, inputs)
	running.Wait()
	return cmp.Or(ctx.Err(), output.err, failedOn(all, failures))
}

// nameAmong is the name of machines[i], with its address if another has that name too.
func nameAmong(machines []protocol.Peer, i int) string {
	m := machines[i]
	twin := func(p protocol.Peer) bool { return p.Hello.Name == m.Hello.Name && p.Addr != m.Addr }
	if slices.ContainsFunc(machines, twin) {
		return fmt.Sprintf("%s (%s)", m.Hello.Name, m.Addr.Addr())
	}
	return m.Hello.Name
}

// failedOn has a line for each machine on which the command has not succeeded.
func failedOn(all operator.All, failures []error) error {
	var lines []string
	var next string
	for i, err := range failures {
		exit, ran := errors.AsType[*exec.ExitError](err)
		switch name := nameAmong(all.Machines, i); {
		case ran:
			lines = append(lines, fmt.Sprintf("%s: %v", name, exit))
			if exit.ExitCode() == sshFailed {
				next = cmp.Or(next, sshFailedHint+"; a key with a passphrase must be in ssh-agent")
			}
		case err != nil:
			lines, next = append(lines, err.Error()), cmp.Or(next, hint.Next(err))
		}
	}
	for _, name := range all.Unlisted {
		lines = append(lines, name+" was left out, as Kubernetes has no Node of that name")
	}
	for _, m := range all.Silent {
		lines = append(lines, m.Name+" does not answer")
	}
	const seeStatus = "see how the machines are with `prole-image status`"
	switch total := len(all.Machines) + len(all.Unlisted) + len(all.Silent); {
	case len(lines) > 0:
		list := strings.Join(lines, "\n  ")
		err := fmt.Errorf("the command failed on %d of %d machines:\n  %s", len(lines), total, list)
		return hint.With(err, "%s", cmp.Or(next, "try one of them alone, with `prole-image ssh NODE`"))
	case all.NoRoster:
		return hint.With(errors.New("no server lists the members, so the command may have missed some"), seeStatus)
	case total == 0:
		return hint.With(errors.New("no machine of this cluster answers"), seeStatus)
	}
	return nil
}

// fanOut copies from to each pipe that is still read, and then closes them.
func fanOut(from io.Reader, to []*io.PipeWriter) {
	for buf := make([]byte, 32<<10); !prompt.IsTerminal(from); {
		n, err := from.Read(buf)
		for _, pipe := range to {
			_, _ = pipe.Write(buf[:n]) // a command may end before its input does
		}
		if err != nil {
			break
		}
	}
	for _, pipe := range to {
		_ = pipe.Close()
	}
}

// prefixer prints the lines of many machines, each whole and after its machine's name.
type prefixer struct {
	mu sync.Mutex
	// err is the first failure to print.
	err error
}

// run copies through pipes of its own. Those of exec would wait for the end of stdin, and cut off a slow reader.
func (p *prefixer) run(session *exec.Cmd, name string, input io.Reader, ui *ui) error {
	stdin, inErr := session.StdinPipe()
	stdout, outErr := session.StdoutPipe()
	stderr, errErr := session.StderrPipe()
	if err := cmp.Or(inErr, outErr, errErr); err != nil {
		return err
	}
	if err := session.Start(); err != nil {
		return err
	}
	go func() {
		_, _ = io.Copy(stdin, input) // a command may end before its input does
		_ = stdin.Close()
		_, _ = io.Copy(io.Discard, input) // the others read on
	}()
	var copying sync.WaitGroup
	copying.Go(func() { p.copy(ui.stdout, name, stdout) })
	p.copy(ui.stderr, name, stderr)
	copying.Wait()
	return session.Wait()
}

// copy keeps every byte, but on a terminal, where one machine could draw over the lines of another.
func (p *prefixer) copy(to io.Writer, name string, from io.Reader) {
	terminal := prompt.IsTerminal(to)
	for r := bufio.NewReader(from); ; {
		line, _ := r.ReadString('\n') // Wait tells how it has ended
		if line == "" {
			return
		}
		line = strings.TrimSuffix(line, "\n")
		if terminal {
			line = text.PrintableLines(strings.TrimSuffix(line, "\r"))
		}
		p.mu.Lock()
		_, err := fmt.Fprintf(to, "%s: %s\n", name, line)
		p.err = cmp.Or(p.err, err)
		p.mu.Unlock()
	}
}
