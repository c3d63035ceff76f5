package fingerprint

import (
	"bytes"
	"strconv"
)

// maxSmallExponent is how many digits of an exponent fit an int64, with room
// for the shift of the decimal point.
const maxSmallExponent = 18

func isDigit(c byte) bool { return c-'0' <= 9 }

// number writes the sign, the digits without zeros at either end, the power of
// ten unless it is zero, and a semicolon: 500 and 0.5e3 both give "5e2;".
func number(src []byte, i int, out []byte) (int, []byte) {
	if i < len(src) && src[i] == '-' {
		out = append(out, '-')
		i++
	}
	first, start := len(out), i
	if i < len(src) && src[i] == '0' {
		i++
	} else {
		for ; i < len(src) && isDigit(src[i]); i++ {
			out = append(out, src[i])
		}
	}
	if i == start {
		return invalid, out
	}

	var shift int64
	if i < len(src) && src[i] == '.' {
		i++
		for ; i < len(src) && isDigit(src[i]); i++ {
			if src[i] != '0' || len(out) > first {
				out = append(out, src[i])
			}
			shift--
		}
		if shift == 0 {
			return invalid, out
		}
	}

	var exponent []byte
	negative := false
	if i < len(src) && src[i]|0x20 == 'e' {
		if i++; i < len(src) && (src[i] == '+' || src[i] == '-') {
			negative = src[i] == '-'
			i++
		}
		for start = i; i < len(src) && isDigit(src[i]); {
			i++
		}
		if i == start {
			return invalid, out
		}
		exponent = bytes.TrimLeft(src[start:i], "0")
	}

	if len(out) == first {
		return i, append(out, '0', ';')
	}
	for out[len(out)-1] == '0' {
		out = out[:len(out)-1]
		shift++
	}
	switch {
	case len(exponent) > 0 || shift < -9 || shift > 9:
		out = appendPower(out, exponent, negative, shift)
	case shift < 0:
		out = append(out, 'e', '-', byte('0'-shift))
	case shift > 0:
		out = append(out, 'e', byte('0'+shift))
	}
	return i, append(out, ';')
}

// appendPower writes "e" and the sum of an exponent and shift, unless it is zero.
func appendPower(out, exponent []byte, negative bool, shift int64) []byte {
	if len(exponent) <= maxSmallExponent {
		var power int64
		for _, c := range exponent {
			power = power*10 + int64(c-'0')
		}
		if negative {
			power = -power
		}
		if power += shift; power == 0 {
			return out
		}
		return strconv.AppendInt(append(out, 'e'), power, 10)
	}

	// Add digit by digit, since math/big parses in more than linear time. The
	// exponent outweighs any shift, so its sign stands.
	out = append(out, 'e')
	if negative {
		out, shift = append(out, '-'), -shift
	}
	first := len(out)
	out = append(append(out, '0'), exponent...)
	for i, carry := len(out)-1, shift; carry != 0; i-- {
		carry += int64(out[i] - '0')
		digit := (carry%10 + 10) % 10
		out[i], carry = byte('0'+digit), (carry-digit)/10
	}
	return append(out[:first], bytes.TrimLeft(out[first:], "0")...)
}
