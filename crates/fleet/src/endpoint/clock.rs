//! The offset of a node's clock, estimated from the times in its requests. No I/O.

use std::ops::RangeInclusive;

use jiff::Timestamp;

/// Each change costs a write.
const TOLERANCE_SECONDS: i64 = 5;

/// The offset in seconds, which stays `known` unless that cannot be so. The node read `stamp` from
/// its clock at some time `within` the hub's, so a request that was held up proves no drift.
pub(super) fn offset(known: i64, stamp: Timestamp, within: RangeInclusive<Timestamp>) -> i64 {
    let [least, most] =
        [within.end(), within.start()].map(|time| stamp.duration_since(*time).as_secs());
    let nearest = known.max(least).min(most.max(least));
    match nearest {
        _ if (nearest - known).abs() <= TOLERANCE_SECONDS => known,
        _ if nearest.abs() <= TOLERANCE_SECONDS => 0,
        _ => nearest,
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_delay_is_no_drift() {
        let at = |seconds| jiff::Timestamp::from_second(seconds).unwrap();
        for (known, stamp, from, to, expected) in [
            (0, 100, 100, 100, 0),
            (0, 100, 100, 120, 0),
            (0, 96, 100, 100, 0),
            (0, 70, 100, 100, -30),
            (0, 130, 100, 100, 30),
            (-30, 72, 100, 100, -30),
            (-30, 70, 100, 120, -30),
            (-30, 102, 100, 100, 0),
            // The hub's own clock was set back.
            (0, 100, 200, 100, 0),
        ] {
            let found = super::offset(known, at(stamp), at(from)..=at(to));
            assert_eq!(found, expected, "{known} {stamp} {from} {to}");
        }
    }
}
