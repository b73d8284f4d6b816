package cli

import (
	"slices"

	"github.com/mattn/go-runewidth"

	"github.com/prole-image/prole-image/internal/shared/protocol"
	"github.com/prole-image/prole-image/internal/shared/reason"
)

var addonColors = map[protocol.AddonState]int{protocol.AddonReady: green, protocol.AddonWaiting: yellow, protocol.AddonFailed: red}

// addons lists each one's state, and under it what it waits for or why it has failed.
func (l statusLayout) addons(addons []protocol.Addon) []string {
	if len(addons) == 0 {
		return nil
	}
	const heading = "ADD-ON"
	width := len(heading)
	for _, a := range addons {
		width = max(width, runewidth.StringWidth(a.Name))
	}
	lines := []string{"", runewidth.FillRight(heading, width+2) + "STATE"}
	for _, a := range addons {
		state := string(a.State)
		if a.Step != "" {
			state += ": " + a.Step
		}
		lines = append(lines, runewidth.FillRight(a.Name, width+2)+l.paint(addonColors[a.State], state))
		if a.Detail != "" {
			lines = append(lines, l.wrap(a.Detail, "  ")...)
		}
	}
	if slices.ContainsFunc(addons, func(a protocol.Addon) bool { return a.State == protocol.AddonFailed }) {
		lines = append(lines, l.wrap("Next: "+reason.AddonFailed.Reason().Next, "")...)
	}
	return lines
}
