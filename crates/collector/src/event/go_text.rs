//! Values to and from text, as Go converts them.

use std::fmt::{self, Display, LowerExp};

use serde_json::Value;

use super::EventValue;

/// As `strconv.ParseFloat`. A serial number such as `12E456` is too large, and so no number.
pub(super) fn parse_float(text: &str) -> Option<f64> {
    match text.parse::<f64>() {
        Ok(number) if number.is_infinite() && text.ends_with(|c: char| c.is_ascii_digit()) => None,
        Ok(number) => Some(number),
        Err(_) => parse_hex_float(text),
    }
}

/// Such as `0x1.8p4`. Without the exponent it is no number.
fn parse_hex_float(text: &str) -> Option<f64> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let digits = unsigned.strip_prefix("0x").or(unsigned.strip_prefix("0X"))?;
    let (mantissa, exponent) = digits.split_once(['p', 'P'])?;
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let mantissa = u128::from_str_radix(&[whole, fraction].concat(), 16).ok()? as f64;
    let exponent = exponent.parse::<i32>().ok()?.checked_sub(4 * fraction.len() as i32)?;
    let number = Some(mantissa * 2f64.powi(exponent)).filter(|number| number.is_finite())?;
    Some(if text.starts_with('-') { -number } else { number })
}

fn write_float(f: &mut fmt::Formatter, number: impl Display + LowerExp) -> fmt::Result {
    let scientific = format!("{number:e}");
    match scientific
        .split_once('e')
        .and_then(|(digits, power)| Some((digits, power.parse::<i32>().ok()?)))
    {
        Some((digits, power)) if !(-4..6).contains(&power) => write!(f, "{digits}e{power:+03}"),
        None if scientific == "inf" => f.write_str("+Inf"),
        None if scientific == "-inf" => f.write_str("-Inf"),
        _ => write!(f, "{number}"),
    }
}

fn write_all(f: &mut fmt::Formatter, items: impl Iterator<Item = impl Display>) -> fmt::Result {
    write!(f, "[{}]", Vec::from_iter(items.map(|item| item.to_string())).join(" "))
}

/// As `fmt.Sprint`.
impl Display for EventValue {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Int(number) => write!(f, "{number}"),
            Self::Uint(number) => write!(f, "{number}"),
            Self::Float(number) => write_float(f, number),
            Self::Float32(number) => write_float(f, number),
            Self::Bool(flag) => write!(f, "{flag}"),
            Self::Text(text) => f.write_str(text),
            Self::Bytes(bytes) => write_all(f, bytes.iter()),
            Self::Other(value) => match &**value {
                Value::Array(items) => write_all(f, items.iter().cloned().map(Self::from)),
                Value::Object(fields) => {
                    let field =
                        |(key, value): (_, &Value)| format!("{key}:{}", Self::from(value.clone()));
                    f.write_str("map").and_then(|()| write_all(f, fields.iter().map(field)))
                }
                _ => f.write_str("<nil>"),
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_a_number_where_it_is_one_in_go() {
        for (text, expected) in [
            ("-1.5e3", Some(-1500.0)),
            ("12E456", None),
            ("-Inf", Some(f64::NEG_INFINITY)),
            ("0x1p4", Some(16.0)),
            ("-0X1.8P1", Some(-3.0)),
            ("0x10", None),
            ("0x1p99999", None),
            (" 1", None),
        ] {
            assert_eq!(parse_float(text), expected, "{text}");
        }
    }

    #[test]
    fn a_value_is_printed_as_in_go() {
        for (value, expected) in [
            (EventValue::Float(9000.0), "9000"),
            (EventValue::Float(1_500_000.0), "1.5e+06"),
            (EventValue::Float(0.000_01), "1e-05"),
            (EventValue::Float32(0.1), "0.1"),
            (EventValue::Float(f64::INFINITY), "+Inf"),
            (EventValue::Bytes(vec![1, 2]), "[1 2]"),
            (serde_json::json!([1, "a", {"b": null}]).into(), "[1 a map[b:<nil>]]"),
        ] {
            assert_eq!(value.to_string(), expected);
        }
    }
}
