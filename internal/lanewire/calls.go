package lanewire

// UserHeader says for whom a request is made, so that a worker can share its memory out.
const UserHeader = "Rollfarm-User"

// SentAlways is the size up to which sending a task costs less than asking whether a worker has it.
const SentAlways = 32 << 10
