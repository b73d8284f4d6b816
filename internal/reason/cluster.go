package reason

// The codes of AreaCluster.
const (
	NoServer       Code = "no-server"
	ServerStarting Code = "server-starting"
	Electing       Code = "electing"
	TooFewServers  Code = "too-few-servers"
	NeedsApproval  Code = "needs-approval"
	Revoked        Code = "revoked"
	NameTaken      Code = "name-taken"
	NoSeat         Code = "no-seat"
	SeatsEmpty     Code = "seats-empty"
	Removed        Code = "removed"
	OtherCluster   Code = "other-cluster"
	TwoClusters    Code = "two-clusters"
	CAChanged      Code = "ca-changed"
	TokenExpired   Code = "token-expired"
	NodeDeleted    Code = "node-deleted"
	ServerMoved    Code = "server-moved"
	TokenDrift     Code = "token-drift"
	DatastoreLost  Code = "datastore-lost"
	NoQuorum       Code = "no-quorum"

	ChangeUndone  Code = "change-undone"
	ConfigBehind  Code = "config-behind"
	RestoreFailed Code = "restore-failed"
	NotAdopted    Code = "not-adopted"

	AddonFailed      Code = "addon-failed"
	AddonsUnreadable Code = "addons-unreadable"
	AddonsDiffer     Code = "addons-differ"
)

var cluster = []Reason{
	{NoServer, AreaCluster, "No server of this cluster answers.",
		"Power on a machine whose image has the role init or auto and the same prole.key. Where multicast is filtered, list a server under peers. " +
			"If the cluster is lost, run `prole-image found NODE`."},
	{ServerStarting, AreaCluster, "The cluster is there, but no server can enrol this node yet.",
		"Wait. If it lasts, see what `prole-image status` says about the servers."},
	{Electing, AreaCluster, "The node is making sure that no cluster exists, and that it is its turn to found one.",
		"Wait. If it lasts, see what `prole-image status` says about the machine that goes first."},
	{TooFewServers, AreaCluster, "Too few machines are ready to found a cluster with this many servers.",
		"Power on more machines that have a data disk, or lower servers and build again."},
	{NeedsApproval, AreaCluster, "The node waits for the operator's approval.",
		"Run `prole-image approve NODE`."},
	{Revoked, AreaCluster, "The image on this card has been revoked.",
		"Build the image again, and flash the card with it."},
	{NameTaken, AreaCluster, "The cluster knows this name with another key, as after a lost data disk.",
		"If this machine replaces that node, run `prole-image approve NODE`. Otherwise give it another name under nodes."},
	{NoSeat, AreaCluster, "The cluster has all its servers.",
		"To replace a dead one, run `prole-image remove` for it and then `prole-image approve NODE`. Otherwise flash an agent image."},
	{SeatsEmpty, AreaCluster, "The cluster has fewer servers than its config asks for.",
		"Power on another machine that may be a server. A removed server's seat is given by `prole-image approve NODE`."},
	{Removed, AreaCluster, "This machine has been removed from its cluster.",
		"Power it off, or bring it back with `prole-image approve NODE`. Its volumes stay on the data disk."},
	{OtherCluster, AreaCluster, "The only servers that answer belong to another cluster made with the same key.",
		"Power on this node's own servers. To move it to the other cluster, flash its card again and erase its data disk."},
	{TwoClusters, AreaCluster, "Two clusters on this network share one key. Neither is changed.",
		"Decide which to keep. On each of the other's machines, run `prole-firstboot reset --force` and reboot."},
	{CAChanged, AreaCluster, "k3s's certificate authority has changed, so the node enrols again.",
		"Wait; its old certificates are set aside on the data disk."},
	{TokenExpired, AreaCluster, "The join token has run out, so the node enrols again.",
		"Wait; the node goes on by itself."},
	{NodeDeleted, AreaCluster, "This machine's Node was deleted, so it registers again.",
		"Wait. To remove a machine for good, run `prole-image remove NODE`."},
	{ServerMoved, AreaCluster, "The server has a new address, so the node enrols again.",
		"Wait. A fixed address for the server avoids the interruption."},
	{TokenDrift, AreaCluster, "The server token in k3s's data differs from the one that k3s is started with.",
		"A server that has missed `prole-image token rotate` mends this by itself. After k3s's own command, put the new token in /etc/rancher/k3s/prole-token and /var/lib/rancher/k3s/server/token on every server; each goes on by itself."},
	{DatastoreLost, AreaCluster, "This server's datastore is gone, and it will not start an empty cluster in its place.",
		"With other servers up, run `prole-image remove NODE` and then `approve NODE`. " +
			"Otherwise use `prole-image restore`, or start afresh with `prole-image found NODE`."},
	{NoQuorum, AreaCluster, "Too few servers are up for etcd to work. This one is left running.",
		"Power on the other servers. If they are gone for good, `prole-image found NODE` starts an empty cluster."},
	{ChangeUndone, AreaCluster, "The node has undone a change of `apply`.",
		"Read `prole-image logs NODE`, mend the config, and run `prole-image apply` again."},
	{ConfigBehind, AreaCluster, "The cluster has a newer config, which this node cannot take by itself.", "Run `prole-image apply`."},
	{RestoreFailed, AreaCluster, "k3s has not taken the backup's datastore. The node tries again.",
		"Read `prole-image logs NODE`. Another `prole-image restore` replaces this one."},
	{NotAdopted, AreaCluster, "This machine runs its k3s as before, and is not a member of ours yet.",
		"Run `prole-firstboot install` on a server of its cluster, with a bundle of the role auto."},

	{AddonFailed, AreaCluster, "An add-on has failed. `prole-image status` lists it with the cause.",
		"Mend the cause; it goes on by itself. With kubectl, edit or delete an object that it waits for, or create one that the API refuses."},
	{AddonsUnreadable, AreaCluster, "This server cannot read or store the cluster's add-ons.",
		"Wait; it tries again. If it lasts, read `prole-image logs NODE`."},
	{AddonsDiffer, AreaCluster, "This card has other add-ons than the cluster, and they are not installed.",
		"Run `prole-image apply`."},
}
