package storage

import "fmt"

// collection imports images and moves a name, then deletes and collects it all.
func (b *bench) collection() error {
	const tasks = 3
	b.say("Filling and emptying a repository")
	if err := b.importTasks(tasks, b.taskLayers); err != nil {
		return err
	}
	remove := "rm latest"
	for i := range tasks {
		if err := b.script(b.Program, fmt.Sprintf("tag tasks/%d latest", i)); err != nil {
			return err
		}
		remove += fmt.Sprint(" tasks/", i)
	}
	before, err := b.bytesIn("repo")
	if err != nil {
		return err
	}
	if err := b.script(b.Program, remove, "gc --grace 0s", "gc --grace 0s"); err != nil {
		return err
	}
	after, err := b.bytesIn("repo")
	b.add("left after rm and 2 gc", "bytes", float64(after), "before", float64(before))
	return err
}
