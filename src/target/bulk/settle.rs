//! Writes that need no lane: dead letters, and the deletes that empty an index.

use super::{BulkReply, Rejection, Verdict, bulk_request};
use crate::Result;
use crate::action::Action;
use crate::target::Client;

/// Well under the smallest limit of a managed cluster.
const REQUEST_BYTES: usize = 2 << 20;

impl Client {
    /// Sends actions in any order until each is settled, and returns the rejected ones by position.
    /// A conflict counts as settled. The user's `params` are left out, as they may name a pipeline.
    pub(in crate::target) async fn settle(
        &self,
        actions: &[Action],
        documents: &[u8],
    ) -> Result<Vec<(usize, Rejection)>> {
        let mut rejected = Vec::new();
        let mut batches = vec![(0..actions.len()).collect::<Vec<_>>()];
        let mut backoff = self.backoff();
        while let Some(mut batch) = batches.pop() {
            let mut body = Vec::new();
            let mut count = 0;
            while count < batch.len() && body.len() < REQUEST_BYTES {
                let action = &actions[batch[count]];
                self.dialect()
                    .encode(action, &documents[action.document.clone()], &mut body);
                count += 1;
            }
            if count == 0 {
                continue;
            }
            batches.push(batch.split_off(count));

            let mut again = Vec::new();
            let mut cause = None;
            match self.send_bulk(&bulk_request(body.into()), count).await {
                BulkReply::Items(verdicts) => {
                    for (position, verdict) in batch.into_iter().zip(verdicts) {
                        match verdict {
                            Verdict::Applied | Verdict::Absent | Verdict::Conflict(_) => {}
                            Verdict::Rejected(rejection) => rejected.push((position, *rejection)),
                            Verdict::Stop(error) => return Err(*error),
                            Verdict::Retry(error) => {
                                again.push(position);
                                cause = Some(*error);
                            }
                            Verdict::Ambiguous(ambiguous) => {
                                again.push(position);
                                cause = Some(ambiguous.0);
                            }
                        }
                    }
                }
                BulkReply::Retry(error) | BulkReply::Ambiguous(error) => {
                    (again, cause) = (batch, Some(error))
                }
                BulkReply::TooLarge | BulkReply::Refused(_) if count > 1 => {
                    batches.push(batch.split_off(count / 2));
                    again = batch;
                }
                BulkReply::TooLarge => rejected.push((batch[0], Rejection::too_large())),
                BulkReply::Refused(rejection) => rejected.push((batch[0], rejection)),
                BulkReply::Stop(error) => return Err(error),
            }
            batches.push(again);
            match cause {
                Some(cause) => backoff.wait(&cause).await?,
                None => backoff = self.backoff(),
            }
        }
        Ok(rejected)
    }
}

impl Rejection {
    /// For an action that is too large on its own.
    pub fn too_large() -> Self {
        Self {
            status: 413,
            kind: "request_too_large".to_owned(),
            reason: "the document is larger than any request that the cluster accepts; exclude its \
                     largest field, or raise `http.max_content_length` and `indexing_pressure.memory.limit`".to_owned(),
        }
    }
}
