//! Nothing is lost: a batch's receipt is given out only when each of its actions, and of every
//! earlier batch, is acknowledged by the cluster, synced to the dead letters or discarded by policy.
//! A position is confirmed only from a receipt.
//!
//! Guarded by `a_receipt_waits_for_every_earlier_action`, and by the kill tests in `restart`.

use std::collections::VecDeque;

#[derive(Debug)]
pub struct Checkpoint<R> {
    /// The unsettled actions and the receipt of each open batch.
    open: VecDeque<(usize, R)>,
    first_ticket: u64,
}

impl<R> Checkpoint<R> {
    pub fn new() -> Self {
        Self {
            open: VecDeque::new(),
            first_ticket: 0,
        }
    }

    pub fn open(&mut self, actions: usize, receipt: R) -> u64 {
        self.open.push_back((actions, receipt));
        self.first_ticket + self.open.len() as u64 - 1
    }

    pub fn settle(&mut self, ticket: u64) {
        self.open[(ticket - self.first_ticket) as usize].0 -= 1;
    }

    pub fn receipt(&mut self, ticket: u64) -> &mut R {
        &mut self.open[(ticket - self.first_ticket) as usize].1
    }

    pub fn next_receipt(&mut self) -> Option<R> {
        let (_, receipt) = self.open.pop_front_if(|(unsettled, _)| *unsettled == 0)?;
        self.first_ticket += 1;
        Some(receipt)
    }
}

#[cfg(test)]
mod tests {
    use super::Checkpoint;

    #[test]
    fn a_receipt_waits_for_every_earlier_action() {
        let mut checkpoint = Checkpoint::new();
        let (first, second) = (checkpoint.open(2, "first"), checkpoint.open(1, "second"));
        checkpoint.open(0, "empty");
        checkpoint.settle(second);
        checkpoint.settle(first);
        assert_eq!(checkpoint.next_receipt(), None);
        checkpoint.settle(first);
        let receipts: Vec<_> = std::iter::from_fn(|| checkpoint.next_receipt()).collect();
        assert_eq!(receipts, ["first", "second", "empty"]);
    }
}
