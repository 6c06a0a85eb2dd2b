//! A trace's sums, in the form of `/v1/traces/{id}/stats`.

use std::collections::BTreeMap;

use serde::Serialize;

use super::chrome::RecordedSpan;

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct TraceStats {
    total_wall_time_us: i64,
    by_category: ByCategory,
    by_rank: BTreeMap<i64, RankStats>,
}

#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct RankStats {
    by_category: ByCategory,
}

#[derive(Debug, Default, Serialize)]
struct ByCategory(BTreeMap<String, Durations>);

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
struct Durations {
    total_us: i64,
    count: usize,
    min_us: i64,
    max_us: i64,
    avg_us: f64,
}

impl TraceStats {
    /// The sums saturate, since a file may hold any number.
    pub(super) fn of(spans: &[RecordedSpan]) -> Self {
        let start = spans.iter().map(|span| span.start_us).min();
        let end = spans.iter().map(|span| span.start_us.saturating_add(span.duration_us)).max();
        let mut stats = Self {
            total_wall_time_us: end.unwrap_or(0).saturating_sub(start.unwrap_or(0)),
            by_category: ByCategory::default(),
            by_rank: BTreeMap::new(),
        };
        for span in spans {
            stats.by_category.add(span);
            stats.by_rank.entry(span.rank).or_default().by_category.add(span);
        }
        stats
    }
}

impl ByCategory {
    fn add(&mut self, span: &RecordedSpan) {
        let duration = span.duration_us;
        let empty =
            Durations { total_us: 0, count: 0, min_us: duration, max_us: duration, avg_us: 0.0 };
        let durations = self.0.entry(span.category.clone()).or_insert(empty);
        durations.total_us = durations.total_us.saturating_add(duration);
        durations.count += 1;
        durations.min_us = durations.min_us.min(duration);
        durations.max_us = durations.max_us.max(duration);
        durations.avg_us = durations.total_us as f64 / durations.count as f64;
    }
}
