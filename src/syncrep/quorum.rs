//! The rule that turns the standbys' positions into the quorum's.

use walrelay_wire::Lsn;

use crate::settings::Method;

/// A standby's write, flush and apply positions.
pub type Candidate = [Lsn; 3];

/// How far `count` standbys have come at each level, or `None` if there are fewer.
/// `by_priority` has the best first.
pub fn decide(
    method: Method,
    count: usize,
    by_priority: impl Iterator<Item = Candidate>,
    scratch: &mut Vec<Candidate>,
) -> Option<Candidate> {
    let considered = match method {
        Method::First => count,
        Method::Any => usize::MAX,
    };
    scratch.clear();
    scratch.extend(by_priority.take(considered));
    let lowest_that_counts = scratch.len().checked_sub(count)?;
    Some([0, 1, 2].map(|level| {
        let (_, nth, _) = scratch.select_nth_unstable_by_key(lowest_that_counts, |c| c[level]);
        nth[level]
    }))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn the_quorum_is_the_highest_position_that_enough_standbys_have(
            standbys in prop::collection::vec([0..8u64, 0..8, 0..8], 0..7),
            count in 1..5usize,
            method in prop::sample::select(&[Method::First, Method::Any][..]),
        ) {
            let candidates = standbys.iter().map(|standby| standby.map(Lsn));
            let decided = decide(method, count, candidates, &mut Vec::new());
            prop_assert_eq!(decided.is_some(), standbys.len() >= count);
            for (level, position) in decided.into_iter().flatten().enumerate() {
                let is_safe = |lsn| match method {
                    Method::First => standbys[..count].iter().all(|s| s[level] >= lsn),
                    Method::Any => standbys.iter().filter(|s| s[level] >= lsn).count() >= count,
                };
                prop_assert!(is_safe(position.0) && !is_safe(position.0 + 1));
            }
        }
    }
}
