//! Keeps the archives of opweave jobs' code in S3, or in a store that speaks its protocol.
//!
//! Each archive has a folder named by its content:
//!
//! | Object | Is |
//! | --- | --- |
//! | `DIGEST/code.tar.gz` | the archive |
//! | `DIGEST/jobs/JOB/...` | there for each job that needs it, with what else that has to fetch |
//! | `DIGEST/leaving/JOB` | there while a job that is being removed may delete the archive |
//!
//! A launch and a removal each write their own object first, and then look for the other's. So the
//! archive is never deleted under a job that has just found it there.

mod address;
mod fault;
mod mute;
mod upload;

use std::time::{Duration, SystemTime};

use aws_config::retry::RetryConfig;
use aws_config::timeout::TimeoutConfig;
use aws_config::{BehaviorVersion, Region, SdkConfig};
use aws_sdk_s3::Client;
use aws_sdk_s3::config::{Builder, RequestChecksumCalculation};
use aws_sdk_s3::presigning::PresigningConfig;
use aws_sdk_s3::types::Object;
use opweave_backend::calls::traced;
use opweave_backend::{Attempt, Error, Launch, Result};
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

pub use self::address::Address;
use self::fault::Call;
pub use self::mute::muted;

/// The longest that S3 lets a link last.
const LINK_TIME: Duration = Duration::from_secs(7 * 24 * 3600);
/// A removal that has taken longer than this was killed.
const LEAVING_TIME: Duration = Duration::from_secs(120);
const LEAVING_PAUSE: Duration = Duration::from_millis(200);
/// How long one try of a call may take, with a part of an archive over a slow line.
const TRY_TIMEOUT: Duration = Duration::from_secs(600);
const ARCHIVE: &str = "code.tar.gz";

/// One job's claim on an archive. It is stored in the job's record, and with the job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    /// The bucket.
    pub bucket: Address,
    /// The archive's name.
    pub digest: String,
    /// The slug of the job's id.
    pub job: String,
}

/// A [`Claim`], and a connection to its bucket.
#[derive(Clone, Debug)]
pub struct Bucket {
    client: Client,
    claim: Claim,
}

impl Claim {
    /// That of `attempt`'s job, if it has code.
    pub fn of(bucket: &Address, attempt: &Attempt) -> Option<Self> {
        Some(Self {
            bucket: bucket.clone(),
            digest: attempt.code()?.archive.digest.clone(),
            job: attempt.id().slug().to_owned(),
        })
    }

    /// Where one of the job's own files is, from the archive's folder.
    pub fn own(&self, name: &str) -> String {
        format!("jobs/{}/{name}", self.job)
    }

    /// Connects with the credentials of `config`, or else with those that the AWS CLI would find.
    pub async fn open(&self, config: Option<&SdkConfig>) -> Result<Bucket> {
        let config = match config {
            Some(config) => config.clone(),
            None => {
                // Otherwise the SDK spends seconds asking the metadata service for a region.
                let loader = aws_config::defaults(BehaviorVersion::latest());
                let region = aws_config::environment::EnvironmentVariableRegionProvider::new();
                let region = aws_config::meta::region::RegionProviderChain::first_try(region);
                loader.region(region.or_else("us-east-1")).load().await
            }
        };
        let timeouts = TimeoutConfig::builder().operation_attempt_timeout(TRY_TIMEOUT);
        let mut settings = Builder::from(&config)
            .behavior_version(BehaviorVersion::latest())
            .retry_config(RetryConfig::standard().with_max_attempts(5))
            .timeout_config(timeouts.build())
            // The signature covers each part, and other stores lack S3's newer checksums.
            .request_checksum_calculation(RequestChecksumCalculation::WhenRequired);
        if let Some(endpoint) = self.bucket.endpoint() {
            settings = settings.endpoint_url(endpoint).force_path_style(true);
        }
        // S3 names a bucket's region even where it refuses the call.
        let client = Client::from_conf(settings.clone().build());
        let head = client.head_bucket().bucket(self.bucket.name()).send();
        let region = match traced("AWS: s3:HeadBucket", muted(head)).await {
            Ok(answer) => answer.bucket_region,
            Err(error) => match error.raw_response() {
                Some(it) => it.headers().get("x-amz-bucket-region").map(Into::into),
                None => return Err(fault::explain("s3:ListBucket", &self.bucket, &error)),
            },
        };
        if let Some(region) = region {
            settings = settings.region(Region::new(region));
        }
        let (client, claim) = (Client::from_conf(settings.build()), self.clone());
        Ok(Bucket { client, claim })
    }
}

impl Bucket {
    /// Makes the claim, as `files` of the job's own, and uploads the archive unless it is there.
    /// An error leaves nothing behind.
    pub async fn hold(&self, files: &[(String, String)], launch: &Launch) -> Result<()> {
        let Some(code) = launch.attempt().code() else {
            return Ok(());
        };
        let held = async {
            let only = [("claim".to_owned(), String::new())];
            for (name, text) in if files.is_empty() { &only } else { files } {
                self.put(&self.claim.own(name), text.clone().into_bytes())
                    .await?;
            }
            let is_leaving = |object: &Object| {
                let written = object
                    .last_modified
                    .and_then(|it| SystemTime::try_from(it).ok());
                written.is_some_and(|it| it.elapsed().unwrap_or_default() < LEAVING_TIME)
            };
            while self.list("leaving/").await?.iter().any(is_leaving) {
                launch.check_cancelled()?;
                sleep(LEAVING_PAUSE).await;
            }
            let bytes = i64::try_from(code.archive.bytes).ok();
            match self.list(ARCHIVE).await?.iter().any(|it| it.size == bytes) {
                true => Ok(()),
                false => self.upload(code, launch).await,
            }
        };
        let outcome = held.await;
        if outcome.is_err() {
            // The first error is the one to report.
            let _ = self.release().await;
        }
        outcome
    }

    /// Gives the claim up, and deletes the archive if it was the last.
    pub async fn release(&self) -> Result<()> {
        let leaving = format!("leaving/{}", self.claim.job);
        self.put(&leaving, Vec::new()).await?;
        let cleared = async {
            for object in self.list(&self.claim.own("")).await? {
                self.delete(object.key.unwrap_or_default()).await?;
            }
            match self.list("jobs/").await?.is_empty() {
                true => self.delete(self.key(ARCHIVE)).await,
                false => Ok(()),
            }
        };
        let cleared = cleared.await;
        cleared.and(self.delete(self.key(&leaving)).await)
    }

    /// A link with which anybody can fetch the archive, for a week or until the credentials expire.
    pub async fn link(&self) -> Result<String> {
        let expiry = PresigningConfig::expires_in(LINK_TIME).map_err(Error::other)?;
        let request = self.client.get_object().bucket(self.claim.bucket.name());
        let request = request.key(self.key(ARCHIVE)).presigned(expiry);
        let signed = request.call("s3:GetObject", &self.claim.bucket).await?;
        Ok(signed.uri().to_owned())
    }

    /// The URL of the archive's folder, for a reader with credentials of its own, and its region.
    pub async fn url(&self) -> Result<(String, String)> {
        let link = self.link().await?;
        let path = link.split('?').next().unwrap_or_default();
        let region = self.client.config().region().map(ToString::to_string);
        let folder = path.trim_end_matches(ARCHIVE).to_owned();
        Ok((folder, region.unwrap_or_default()))
    }

    fn key(&self, name: &str) -> String {
        format!("{}{}/{name}", self.claim.bucket.prefix(), self.claim.digest)
    }

    async fn put(&self, name: &str, bytes: Vec<u8>) -> Result<()> {
        let (bucket, request) = (&self.claim.bucket, self.client.put_object());
        let request = request.bucket(bucket.name()).key(self.key(name));
        let sent = request.body(bytes.into()).send();
        sent.call("s3:PutObject", bucket).await.map(drop)
    }

    /// The first page is enough to tell whether there are any.
    async fn list(&self, start: &str) -> Result<Vec<Object>> {
        let (bucket, request) = (&self.claim.bucket, self.client.list_objects_v2());
        let sent = request.bucket(bucket.name()).prefix(self.key(start)).send();
        let page = sent.call("s3:ListBucket", bucket).await?;
        Ok(page.contents.unwrap_or_default())
    }

    async fn delete(&self, key: String) -> Result<()> {
        let (bucket, request) = (&self.claim.bucket, self.client.delete_object());
        let sent = request.bucket(bucket.name()).key(key).send();
        sent.call("s3:DeleteObject", bucket).await.map(drop)
    }
}
