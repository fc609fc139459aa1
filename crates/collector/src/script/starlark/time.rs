//! `time.star`.

use std::cmp::Ordering;
use std::fmt;

use allocative::Allocative;
use anyhow::Context;
use farside_api::gnmic::GnmicDuration;
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp, Zoned};
use starlark::any::ProvidesStaticType;
use starlark::environment::{GlobalsBuilder, Methods, MethodsBuilder, MethodsStatic};
use starlark::values::{
    Heap, NoSerialize, StarlarkValue, UnpackValue, Value, ValueError, ValueLike, starlark_value,
};
use starlark::{starlark_module, starlark_simple_value};

use crate::go_layout::{Layout, RFC_3339};

const UNITS: [(&str, i64); 6] = [
    ("nanosecond", 1),
    ("microsecond", 1000),
    ("millisecond", 1_000_000),
    ("second", 1_000_000_000),
    ("minute", 60_000_000_000),
    ("hour", 3_600_000_000_000),
];

/// In nanoseconds.
#[derive(Debug, Clone, Copy, ProvidesStaticType, NoSerialize, Allocative)]
struct Duration(i64);
starlark_simple_value!(Duration);

#[derive(Debug, Clone, ProvidesStaticType, NoSerialize, Allocative)]
struct Time(#[allocative(skip)] Zoned);
starlark_simple_value!(Time);

impl fmt::Display for Duration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", format!("{:#}", SignedDuration::from_nanos(self.0)).replace(' ', ""))
    }
}

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let layout = Layout::new("2006-01-02 15:04:05.999999999 -0700 MST");
        f.write_str(&layout.format(&self.0).unwrap_or_default())
    }
}

fn in_range<T>(result: Option<T>) -> starlark::Result<T> {
    Ok(result.context("a time or a duration is out of range")?)
}

fn duration(value: Value) -> Option<i64> {
    value.downcast_ref::<Duration>().map(|duration| duration.0)
}

fn integer(value: Value) -> Option<i64> {
    i64::unpack_value(value).ok().flatten()
}

#[starlark_value(type = "time.duration")]
impl<'v> StarlarkValue<'v> for Duration {
    fn get_attr(&self, name: &str, heap: &'v Heap) -> Option<Value<'v>> {
        let (_, unit) = UNITS.into_iter().find(|(unit, _)| name.strip_suffix('s') == Some(unit))?;
        Some(match unit < 1_000_000_000 {
            true => heap.alloc(self.0 / unit),
            false => heap.alloc(self.0 as f64 / unit as f64),
        })
    }

    fn equals(&self, other: Value<'v>) -> starlark::Result<bool> {
        Ok(duration(other) == Some(self.0))
    }

    fn compare(&self, other: Value<'v>) -> starlark::Result<Ordering> {
        let order = duration(other).map(|other| Ok(self.0.cmp(&other)));
        order.unwrap_or_else(|| ValueError::unsupported_with(self, "compare", other))
    }

    fn add(&self, other: Value<'v>, heap: &'v Heap) -> Option<starlark::Result<Value<'v>>> {
        Some(in_range(self.0.checked_add(duration(other)?)).map(|sum| heap.alloc(Self(sum))))
    }

    fn sub(&self, other: Value<'v>, heap: &'v Heap) -> starlark::Result<Value<'v>> {
        let Some(less) = duration(other) else {
            return ValueError::unsupported_with(self, "-", other);
        };
        in_range(self.0.checked_sub(less)).map(|rest| heap.alloc(Self(rest)))
    }

    fn mul(&self, other: Value<'v>, heap: &'v Heap) -> Option<starlark::Result<Value<'v>>> {
        Some(in_range(self.0.checked_mul(integer(other)?)).map(|product| heap.alloc(Self(product))))
    }

    fn rmul(&self, other: Value<'v>, heap: &'v Heap) -> Option<starlark::Result<Value<'v>>> {
        self.mul(other, heap)
    }

    fn div(&self, other: Value<'v>, heap: &'v Heap) -> starlark::Result<Value<'v>> {
        match (duration(other), integer(other)) {
            (Some(unit), _) if unit != 0 => Ok(heap.alloc(self.0 as f64 / unit as f64)),
            (_, Some(parts)) => {
                in_range(self.0.checked_div(parts)).map(|part| heap.alloc(Self(part)))
            }
            _ => ValueError::unsupported_with(self, "/", other),
        }
    }
}

impl Time {
    fn plus<'v>(&self, nanoseconds: SignedDuration, heap: &'v Heap) -> starlark::Result<Value<'v>> {
        in_range(self.0.checked_add(nanoseconds).ok()).map(|time| heap.alloc(Self(time)))
    }
}

#[starlark_value(type = "time.time")]
impl<'v> StarlarkValue<'v> for Time {
    fn get_methods() -> Option<&'static Methods> {
        static METHODS: MethodsStatic = MethodsStatic::new();
        METHODS.methods(time_methods)
    }

    fn get_attr(&self, name: &str, heap: &'v Heap) -> Option<Value<'v>> {
        let time = &self.0;
        let number: i64 = match name {
            "year" => time.year().into(),
            "month" => time.month().into(),
            "day" => time.day().into(),
            "hour" => time.hour().into(),
            "minute" => time.minute().into(),
            "second" => time.second().into(),
            "nanosecond" => time.subsec_nanosecond().into(),
            "unix" => time.timestamp().as_second(),
            "unix_nano" => time.timestamp().as_nanosecond().try_into().ok()?,
            _ => return None,
        };
        Some(heap.alloc(number))
    }

    fn equals(&self, other: Value<'v>) -> starlark::Result<bool> {
        Ok(other.downcast_ref::<Self>().is_some_and(|other| self.0 == other.0))
    }

    fn compare(&self, other: Value<'v>) -> starlark::Result<Ordering> {
        let order = other.downcast_ref::<Self>().map(|other| Ok(self.0.cmp(&other.0)));
        order.unwrap_or_else(|| ValueError::unsupported_with(self, "compare", other))
    }

    fn add(&self, other: Value<'v>, heap: &'v Heap) -> Option<starlark::Result<Value<'v>>> {
        Some(self.plus(SignedDuration::from_nanos(duration(other)?), heap))
    }

    fn radd(&self, other: Value<'v>, heap: &'v Heap) -> Option<starlark::Result<Value<'v>>> {
        self.add(other, heap)
    }

    fn sub(&self, other: Value<'v>, heap: &'v Heap) -> starlark::Result<Value<'v>> {
        match (duration(other), other.downcast_ref::<Self>()) {
            (Some(less), _) => self.plus(-SignedDuration::from_nanos(less), heap),
            (_, Some(start)) => {
                let elapsed = self.0.duration_since(&start.0).as_nanos().try_into();
                in_range(elapsed.ok()).map(|elapsed| heap.alloc(Duration(elapsed)))
            }
            _ => ValueError::unsupported_with(self, "-", other),
        }
    }
}

fn zone(name: &str) -> anyhow::Result<TimeZone> {
    Ok(match name {
        "" | "UTC" => TimeZone::UTC,
        "Local" => TimeZone::system(),
        name => TimeZone::get(name)?,
    })
}

#[starlark_module]
fn time_methods(builder: &mut MethodsBuilder) {
    fn format(this: &Time, layout: &str) -> anyhow::Result<String> {
        Layout::new(layout).format(&this.0).context("the layout is not valid")
    }

    fn in_location(this: &Time, location: &str) -> anyhow::Result<Time> {
        Ok(Time(this.0.with_time_zone(zone(location)?)))
    }
}

#[starlark_module]
fn functions(builder: &mut GlobalsBuilder) {
    fn now() -> anyhow::Result<Time> {
        Ok(Time(Zoned::now()))
    }

    fn from_timestamp(sec: i64, #[starlark(default = 0)] nsec: i64) -> anyhow::Result<Time> {
        let time = Timestamp::from_second(sec)?.checked_add(SignedDuration::from_nanos(nsec))?;
        Ok(Time(time.to_zoned(TimeZone::system())))
    }

    fn is_valid_timezone(location: &str) -> anyhow::Result<bool> {
        Ok(zone(location).is_ok())
    }

    fn parse_duration(text: &str) -> anyhow::Result<Duration> {
        let parsed = GnmicDuration::try_from(serde_json::Value::from(text));
        Ok(Duration(parsed.map_err(anyhow::Error::msg)?.0))
    }

    fn parse_time(x: &str, format: Option<&str>, location: Option<&str>) -> anyhow::Result<Time> {
        let layout = Layout::new(format.unwrap_or(RFC_3339));
        let time = layout.parse_in(x, zone(location.unwrap_or_default())?);
        time.map(Time).context("the text does not fit the format")
    }

    #[allow(clippy::too_many_arguments)]
    fn time(
        #[starlark(require = named)] year: i32,
        #[starlark(require = named, default = 1)] month: i32,
        #[starlark(require = named, default = 1)] day: i32,
        #[starlark(require = named, default = 0)] hour: i32,
        #[starlark(require = named, default = 0)] minute: i32,
        #[starlark(require = named, default = 0)] second: i32,
        #[starlark(require = named, default = 0)] nanosecond: i32,
        #[starlark(require = named, default = "")] location: &str,
    ) -> anyhow::Result<Time> {
        let date = jiff::civil::Date::new(year.try_into()?, month.try_into()?, day.try_into()?)?;
        let time = jiff::civil::Time::new(
            hour.try_into()?,
            minute.try_into()?,
            second.try_into()?,
            nanosecond,
        )?;
        Ok(Time(date.to_datetime(time).to_zoned(zone(location)?)?))
    }
}

pub(super) fn members(builder: &mut GlobalsBuilder) {
    for (name, nanoseconds) in UNITS {
        builder.set(name, Duration(nanoseconds));
    }
    functions(builder);
}
