package staging

// TakeStored returns what the uploads of a capture, and of those that it descends from,
// have added to the repository. Each byte is returned once, whoever asks.
func (a *Area) TakeStored(name string) (bytes int64, err error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	c, err := a.sealed(name)
	if err != nil {
		return 0, err
	}
	for _, top := range c.tops {
		bytes, top.stored = bytes+top.stored, 0
	}
	return bytes, nil
}

// StagedBytes returns the room that a capture's files take, with those that it stacks on.
func (a *Area) StagedBytes(name string) (bytes int64, err error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	c, err := a.sealed(name)
	if err != nil {
		return 0, err
	}
	for _, top := range c.tops {
		bytes += top.StagedBytes()
	}
	return bytes, nil
}
