//! Which of a node's workers failed first, and when. Batch tells only how the container ended, so
//! the script says it at the end of the log. A job of one worker has no need of that.

use aws_sdk_batch::types::JobDetail;
use opweave_backend::Exit;
use opweave_backend::shell::Report;

use crate::api::Answer;
use crate::aws::Region;
use crate::fault::Cause;

/// Lines of the workers' other stream may come after the report.
const LAST_LINES: u8 = 100;
const DEFAULT_GROUP: &str = "/aws/batch/job";

#[derive(Clone, Copy, Debug)]
pub(crate) struct FirstFailure {
    pub(crate) rank: u32,
    pub(crate) exit: Exit,
    /// In milliseconds since 1970.
    pub(crate) at: Option<i64>,
}

/// The CloudWatch group that holds the logs of all `job`'s nodes.
pub(crate) fn log_group(job: &JobDetail) -> &str {
    let of_nodes = || {
        let range = job.node_properties()?.node_range_properties().first()?;
        range.container()?.log_configuration()
    };
    let logging = of_nodes().or_else(|| job.container()?.log_configuration());
    let group = logging.and_then(|it| it.options()?.get("awslogs-group"));
    group.map_or(DEFAULT_GROUP, String::as_str)
}

/// The report in a stream, if that has arrived.
pub(crate) async fn read(
    region: &Region,
    group: &str,
    stream: &str,
) -> Answer<Option<FirstFailure>> {
    let lines = tail(region, group, stream, LAST_LINES).await?;
    let report = lines
        .iter()
        .find_map(|(_, line)| Report::parse(line.as_bytes()));
    Ok(report.map(|Report { rank, exit, at, .. }| {
        let at = at.and_then(|at| at.as_millis().try_into().ok());
        FirstFailure { rank, exit, at }
    }))
}

/// Up to `count` of a stream's last lines with their times, the newest first.
pub(crate) async fn tail(
    region: &Region,
    group: &str,
    stream: &str,
    count: u8,
) -> Answer<Vec<(i64, String)>> {
    let request = region.api.logs.get_log_events().log_group_name(group);
    let request = request.log_stream_name(stream).start_from_head(false);
    let (mut token, mut lines) = (None, Vec::new());
    while let left @ 1.. = usize::from(count).saturating_sub(lines.len()) {
        region.pace_log_read().await;
        let page = request
            .clone()
            .limit(left as i32)
            .set_next_token(token.clone());
        let page = match region.api.call("logs:GetLogEvents", page.send()).await {
            // A stream is named before it exists.
            Err(fault) if fault.cause == Cause::NotFound => break,
            page => page?,
        };
        let events = page.events.into_iter().flatten().rev();
        lines.extend(events.filter_map(|event| event.timestamp.zip(event.message)));
        // An empty page is not the end: getting the same token back is.
        let next = page.next_backward_token.or(token.clone());
        if std::mem::replace(&mut token, next) == token {
            break;
        }
    }
    Ok(lines)
}
