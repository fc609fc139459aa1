//! Putting things after those that they depend on.

/// Places `0..count` in their own order, with each one's dependencies moved ahead of it. The error
/// is a cycle, which starts and ends with the same place.
pub fn dependency_order<'a>(
    count: usize,
    dependencies: impl Fn(usize) -> &'a [usize],
) -> Result<Vec<usize>, Vec<usize>> {
    let mut order = Vec::new();
    let mut is_placed = vec![false; count];
    for first in 0..count {
        let mut path = vec![first];
        while let Some(&at) = path.last().filter(|_| !is_placed[first]) {
            let Some(&next) = dependencies(at).iter().find(|next| !is_placed[**next]) else {
                is_placed[at] = true;
                order.extend(path.pop());
                continue;
            };
            if let Some(start) = path.iter().position(|on| *on == next) {
                return Err([&path[start..], &[next]].concat());
            }
            path.push(next);
        }
    }
    Ok(order)
}
