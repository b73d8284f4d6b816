//go:build linux

package contents

const (
	firstCluster = 2
	entrySize    = 32
)

// clusters is what FAT and exFAT share: a heap of clusters, a table that chains them, and directories of entries.
type clusters struct {
	source
	// table and heap are offsets, bits is the width of an entry of the table, and size is a cluster's.
	table, bits, heap, size, count int64
	// listed counts the clusters that the entries so far account for.
	listed int64
}

// entry is a file or a directory.
type entry struct {
	name        string
	isDir       bool
	first, size int64
	// contiguous says that the table has no chain for it.
	contiguous bool
}

func (c *clusters) valid(cluster int64) bool {
	return cluster >= firstCluster && cluster < firstCluster+c.count
}

func (c *clusters) holding(size int64) int64 { return (size + c.size - 1) / c.size }

// link decodes entry i of a piece of the table that begins with an even entry.
func (c *clusters) link(piece block, i int64) int64 {
	const widest = 28 // the rest is reserved in FAT32, and only the largest exFAT volumes need it
	value := piece.number(i*c.bits/8, 4) >> (i * c.bits % 8)
	if c.count >= 1<<widest-16 {
		return value
	}
	return value & (1<<min(c.bits, widest) - 1)
}

// data reads all the clusters of e.
func (c *clusters) data(e entry) (block, error) {
	if !c.valid(e.first) {
		return nil, errDamaged
	}
	if e.contiguous {
		return c.read(c.heap+(e.first-firstCluster)*c.size, c.holding(e.size)*c.size)
	}
	var all block
	for at := e.first; c.valid(at); {
		if len(all) >= maxRead {
			return nil, errDamaged
		}
		cluster, err := c.read(c.heap+(at-firstCluster)*c.size, c.size)
		if err != nil {
			return nil, err
		}
		pair, err := c.read(c.table+at&^1*c.bits/8, 8)
		if err != nil {
			return nil, err
		}
		all, at = append(all, cluster...), c.link(pair, at&1)
	}
	return all, nil
}

// walk visits the tree under the root's entries, nearest first.
func (c *clusters) walk(s *Summary, queue []entry, parse func(dir block) []entry) error {
	for seen := map[int64]bool{}; len(queue) > 0; queue = queue[1:] {
		e := queue[0]
		if err := s.add(e.name, e.isDir, e.size); err != nil {
			return err
		}
		if !e.isDir {
			c.listed += c.holding(e.size)
			continue
		}
		if seen[e.first] {
			return errDamaged
		}
		seen[e.first] = true
		if len(queue) > maxEntries {
			continue // add ends the walk before the queue does
		}
		dir, err := c.data(e)
		if err != nil {
			return err
		}
		c.listed += c.holding(int64(len(dir)))
		for _, child := range parse(dir) {
			child.name = join(e.name, child.name)
			queue = append(queue, child)
		}
	}
	return nil
}
