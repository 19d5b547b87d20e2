package ext4

import "math/bits"

const hashHalfMD4 = 1

var hashSeed = [4]uint32{0x766e6561, 0x8c1f5d27, 0x3b94e0a6, 0xd2476f19}

// nameHash is the hash of directory indexes: half MD4, over unsigned bytes.
func nameHash(name string) uint32 {
	state := hashSeed
	for ; name != ""; name = name[min(32, len(name)):] {
		var words [8]uint32
		for i := range words {
			words[i] = uint32(len(name)) * 0x01010101
		}
		for i := range min(32, len(name)) {
			words[i/4] = words[i/4]<<8 + uint32(name[i])
		}
		halfMD4(&state, &words)
	}
	// The low bit marks collisions, and the highest value the end of a directory.
	return min(state[1]&^1, 0xfffffffc)
}

var md4Rounds = [3]struct {
	add    uint32
	words  [8]uint8
	shifts [4]int
}{
	{0, [8]uint8{0, 1, 2, 3, 4, 5, 6, 7}, [4]int{3, 7, 11, 19}},
	{0x5a827999, [8]uint8{1, 3, 5, 7, 0, 2, 4, 6}, [4]int{3, 5, 9, 13}},
	{0x6ed9eba1, [8]uint8{3, 7, 2, 6, 1, 5, 0, 4}, [4]int{3, 9, 11, 15}},
}

func halfMD4(state *[4]uint32, words *[8]uint32) {
	a, b, c, d := state[0], state[1], state[2], state[3]
	for i := range md4Rounds {
		round := &md4Rounds[i]
		for step, word := range round.words {
			f := b ^ c ^ d
			switch i {
			case 0:
				f = b&c | ^b&d
			case 1:
				f = b&c | b&d | c&d
			}
			a, b, c, d = d, bits.RotateLeft32(a+f+words[word]+round.add, round.shifts[step%4]), b, c
		}
	}
	*state = [4]uint32{state[0] + a, state[1] + b, state[2] + c, state[3] + d}
}
