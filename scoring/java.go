package scoring

// JavaNames returns the name that javac wants for a file of code, and the class that has main.
func JavaNames(code string) (file, class string) { return javaNames(code) }
