package operator

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os/exec"
	"runtime"
	"time"

	"github.com/prole-image/prole-image/internal/shared/tailnet"
)

const tailscaleTimeout = 5 * time.Second

// tailnetPeers asks this computer's Tailscale for the machines that could be nodes.
func tailnetPeers(ctx context.Context) ([]netip.Addr, error) {
	program, err := exec.LookPath("tailscale")
	if err != nil && runtime.GOOS == "darwin" {
		// The app puts nothing on the PATH unless it is asked to.
		program, err = exec.LookPath("/Applications/Tailscale.app/Contents/MacOS/Tailscale")
	}
	if err != nil {
		return nil, errors.New("this computer has no tailscale command")
	}
	ctx, cancel := context.WithTimeout(ctx, tailscaleTimeout)
	defer cancel()
	cmd := exec.CommandContext(ctx, program, "status", "--json")
	cmd.Env, cmd.WaitDelay = append(cmd.Environ(), "TAILSCALE_BE_CLI=1"), time.Second // or the app may open its window
	out, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("`tailscale status` fails: %w", err)
	}
	s, err := tailnet.ReadStatus(bytes.NewReader(out))
	if err == nil && s.BackendState != tailnet.Running {
		return nil, errors.New("this computer's Tailscale is not connected")
	}
	return s.Candidates(), err
}
