//! Sending an archive, in parts, so that memory stays bounded and a broken line costs only one.

use aws_sdk_s3::types::{CompletedMultipartUpload, CompletedPart};
use futures::StreamExt;
use futures::stream::FuturesOrdered;
use opweave_backend::{Code, Error, Launch, Result, size};
use tokio::fs::File;
use tokio::io::AsyncReadExt;

use crate::fault::Call;
use crate::{ARCHIVE, Bucket};

/// S3 takes no smaller part, but for the last.
const PART_BYTES: u64 = 5 << 20;
const PARTS_AT_ONCE: usize = 4;

impl Bucket {
    pub(crate) async fn upload(&self, code: &Code, launch: &Launch) -> Result<()> {
        let (bucket, key) = (&self.claim.bucket, self.key(ARCHIVE));
        let begin = self.client.create_multipart_upload().bucket(bucket.name());
        let begun = begin.key(&key).send().call("s3:PutObject", bucket).await?;
        let id = begun.upload_id.unwrap_or_default();
        let whole = async {
            let parts = Some(self.send_parts(&id, code, launch).await?);
            let parts = CompletedMultipartUpload::builder().set_parts(parts).build();
            let end = self
                .client
                .complete_multipart_upload()
                .bucket(bucket.name());
            let end = end.key(&key).upload_id(&id).multipart_upload(parts);
            end.send().call("s3:PutObject", bucket).await.map(drop)
        };
        let outcome = tokio::select! {
            outcome = whole => outcome,
            () = launch.cancelled() => Err(Error::cancelled()),
        };
        if outcome.is_err() {
            let abort = self.client.abort_multipart_upload().bucket(bucket.name());
            let abort = abort.key(&key).upload_id(&id).send();
            // The first error is the one to report.
            let _ = abort.call("s3:AbortMultipartUpload", bucket).await;
        }
        outcome
    }

    async fn send_parts(
        &self,
        id: &str,
        code: &Code,
        launch: &Launch,
    ) -> Result<Vec<CompletedPart>> {
        let total = code.archive.bytes;
        let unreadable = |cause| Error::cannot(format_args!("read {}", code.path.display()), cause);
        let mut file = File::open(&code.path).await.map_err(unreadable)?;
        let count = total.div_ceil(PART_BYTES);
        let (mut sending, mut parts) = (FuturesOrdered::new(), Vec::new());
        let mut numbers = 1..=i32::try_from(count).map_err(Error::other)?;
        loop {
            let (sent, all) = (
                size((parts.len() as u64 * PART_BYTES).min(total)),
                size(total),
            );
            launch.progress(format_args!("uploading the code: {sent} of {all}"));
            while sending.len() < PARTS_AT_ONCE
                && let Some(number) = numbers.next()
            {
                let (mut bytes, mut part) = (Vec::new(), (&mut file).take(PART_BYTES));
                part.read_to_end(&mut bytes).await.map_err(unreadable)?;
                sending.push_back(self.send_part(id, number, bytes));
            }
            match sending.next().await {
                Some(part) => parts.push(part?),
                None => return Ok(parts),
            }
        }
    }

    async fn send_part(&self, id: &str, number: i32, bytes: Vec<u8>) -> Result<CompletedPart> {
        let bucket = &self.claim.bucket;
        let request = self.client.upload_part().bucket(bucket.name());
        let request = request.key(self.key(ARCHIVE)).upload_id(id);
        let sent = request.part_number(number).body(bytes.into()).send();
        let tag = sent.call("s3:PutObject", bucket).await?.e_tag;
        let part = CompletedPart::builder().part_number(number);
        Ok(part.set_e_tag(tag).build())
    }
}
