package datasets

// Text returns what a file holds, for the keys that take text or {from: PATH}.
func (s *localStore) Text(name string) (string, error) {
	_, text, err := readText(s.path(name))
	if err != nil {
		return "", explain(err)
	}
	return string(text), nil
}
