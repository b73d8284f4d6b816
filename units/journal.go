package units

import "github.com/prole-image/prole-image/internal/shared/plan"

// Journal is the unit that has journald let go of the data disk, and JournalFile is where it is installed.
const (
	Journal     = "prole-journal.service"
	JournalFile = dir + Journal
)

// JournalChanges keep the journal in memory until the node has put /var/log/journal on its data disk.
func JournalChanges() []plan.Change {
	settings := render("", "journal/journald.conf", nil)
	// It sorts after Raspberry Pi OS's 40-rpi-volatile-storage.conf.
	settings = plan.Write("/etc/systemd/journald.conf.d/90-prole.conf", settings.Data, "the journal's size")
	return []plan.Change{
		settings,
		render("systemd-journal-flush.service.d/prole.conf", "journal/flush.conf", nil),
		render(Journal, "journal/"+Journal, nil),
	}
}
