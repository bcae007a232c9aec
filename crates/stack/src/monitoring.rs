//! The alarms and the dashboard.

use muster_core::config::Config;
use serde_json::{Value, json};

use crate::cfn::{Template, reference, sub};

const NAMESPACE: &str = "Muster";

/// An alarm, which is raised when `statistic` is at least `threshold` in each of `periods` periods.
struct Alarm {
    id: &'static str,
    meaning: &'static str,
    runbook: &'static str,
    namespace: &'static str,
    metric: &'static str,
    /// The dimension's name, and the logical id whose `Ref` is the dimension's value.
    dimension: (&'static str, &'static str),
    statistic: &'static str,
    threshold: u32,
    period_minutes: u32,
    periods: u32,
    missing_data: &'static str,
}

const SPEND: Alarm = Alarm {
    id: "SpendLimitAlarm",
    meaning: "The daily spend limit is reached, so nothing launches.",
    runbook: "the-spend-limit-is-reached",
    namespace: NAMESPACE,
    metric: "SpendLimitReached",
    dimension: ("Stack", "AWS::StackName"),
    statistic: "Maximum",
    threshold: 1,
    period_minutes: 5,
    periods: 1,
    missing_data: "notBreaching",
};

const IMAGE_BUILD: Alarm = Alarm {
    id: "ImageBuildAlarm",
    meaning: "The image of a pool of MicroVMs could not be built. `muster status` says why.",
    runbook: "an-image-cannot-be-built",
    metric: "FailedImageBuilds",
    ..SPEND
};

const ALARMS: [Alarm; 5] = [
    Alarm {
        id: "OldestWaitAlarm",
        meaning: "A job has waited 15 minutes for a runner.",
        runbook: "a-job-has-waited-too-long",
        metric: "OldestWaitSeconds",
        threshold: 900,
        ..SPEND
    },
    Alarm {
        id: "NoScanAlarm",
        meaning: "No scan has been complete for 15 minutes, or the reconciler is not running.",
        runbook: "no-complete-scan",
        metric: "SweepAgeSeconds",
        threshold: 600,
        periods: 2,
        missing_data: "breaching",
        ..SPEND
    },
    Alarm {
        id: "UnannouncedJobsAlarm",
        meaning: "Within an hour, scans found three jobs that no webhook announced.",
        runbook: "jobs-found-only-by-scan",
        metric: "UnannouncedJobs",
        statistic: "Sum",
        threshold: 3,
        period_minutes: 60,
        ..SPEND
    },
    Alarm {
        id: "OpenBreakerAlarm",
        meaning: "Launches are held back: runners keep failing to start, or no pass can plan. `muster \
            status` says which.",
        runbook: "a-breaker-is-open",
        metric: "OpenBreakers",
        periods: 2,
        ..SPEND
    },
    Alarm {
        id: "FailedCleanupAlarm",
        meaning: "A finished runner's registration or credential could not be removed.",
        runbook: "clean-up-is-failing",
        metric: "FailedCleanups",
        periods: 3,
        ..SPEND
    },
];

const WEBHOOK_ERRORS: Alarm = Alarm {
    id: "WebhookErrorsAlarm",
    meaning: "The webhook function failed three times in five minutes.",
    runbook: "function-errors",
    namespace: "AWS/Lambda",
    metric: "Errors",
    dimension: ("FunctionName", "WebhookFunction"),
    statistic: "Sum",
    threshold: 3,
    ..SPEND
};

const ERRORS: [Alarm; 3] = [
    WEBHOOK_ERRORS,
    Alarm {
        id: "ReconcilerErrorsAlarm",
        meaning: "The reconciler failed three times in five minutes.",
        dimension: ("FunctionName", "ReconcilerFunction"),
        ..WEBHOOK_ERRORS
    },
    // Lambda counts neither a throttled delivery nor one that could not be recorded as an error.
    Alarm {
        id: "DeliveryErrorsAlarm",
        meaning: "Three deliveries in five minutes were answered with a server error.",
        namespace: "AWS/ApiGateway",
        metric: "5xx",
        dimension: ("ApiId", "Api"),
        ..WEBHOOK_ERRORS
    },
];

pub fn add(stack: &mut Template, config: &Config) {
    let optional = [config.spend.daily_limit.map(|_| &SPEND), config.has_microvms().then_some(&IMAGE_BUILD)];
    let alarms = ALARMS.iter().chain(&ERRORS).chain(optional.into_iter().flatten());
    let ids: Vec<_> = alarms.clone().map(|alarm| alarm.id).collect();
    for alarm in alarms {
        let rule = json!({
            "AlarmDescription": format!("{} See docs/runbook.md#{}", alarm.meaning, alarm.runbook),
            "AlarmActions": config.stack.alarm_topic.as_ref().map(|topic| [topic]),
            "Namespace": alarm.namespace,
            "MetricName": alarm.metric,
            "Dimensions": [{"Name": alarm.dimension.0, "Value": reference(alarm.dimension.1)}],
            "Statistic": alarm.statistic,
            "ComparisonOperator": "GreaterThanOrEqualToThreshold",
            "Threshold": alarm.threshold,
            "Period": alarm.period_minutes * 60,
            "EvaluationPeriods": alarm.periods,
            "TreatMissingData": alarm.missing_data,
        });
        stack.add(alarm.id, "AWS::CloudWatch::Alarm", rule);
    }

    const CONSOLE: &str = "https://console.aws.amazon.com/cloudwatch/home?region=${AWS::Region}";
    let page = if config.stack.dashboard {
        // Dashboards' names are shared by all regions.
        let dashboard = json!({
            "DashboardName": sub("${AWS::StackName}-${AWS::Region}"),
            "DashboardBody": dashboard(&ids),
        });
        stack.add("Overview", "AWS::CloudWatch::Dashboard", dashboard);
        "dashboards/dashboard/${Overview}"
    } else {
        "alarmsV2:"
    };
    stack.output("Dashboard", "The stack's health in CloudWatch", sub(format!("{CONSOLE}#{page}")));
}

/// Builds the dashboard's body. The figures for each pool come from the logs, so that they need no paid metrics.
fn dashboard(alarms: &[&str]) -> Value {
    let widget = |kind: &str, width: u32, height: u32, properties: Value| {
        json!({
            "type": kind,
            "width": width,
            "height": height,
            "properties": properties,
        })
    };
    let graph = |title: &str, statistic: &str, metrics: Value| {
        let properties = json!({
            "title": title,
            "region": "${AWS::Region}",
            "stat": statistic,
            "period": 60,
            "metrics": metrics,
        });
        widget("metric", 8, 6, properties)
    };
    let own = |names: &[&str]| {
        names.iter().map(|name| json!([NAMESPACE, name, "Stack", "${AWS::StackName}"])).collect()
    };
    let logs = |title: &str, view: &str, width: u32, query: &str| {
        widget(
            "log",
            width,
            6,
            json!({"title": title, "region": "${AWS::Region}", "view": view, "query": query}),
        )
    };
    let pools = |query: &str| format!("SOURCE '${{ReconcilerLogs}}' | filter message = 'pool' | {query}");
    let errors = ERRORS.map(|Alarm { namespace, metric, dimension: (dimension, id), .. }| {
        json!([namespace, metric, dimension, format!("${{{id}}}")])
    });
    let alarms: Vec<_> = alarms.iter().map(|id| format!("${{{id}.Arn}}")).collect();

    let widgets = [
        widget("alarm", 24, 3, json!({"title": "Alarms", "alarms": alarms})),
        logs(
            "Pools now",
            "table",
            12,
            &pools(
                "stats latest(queued) as Queued, latest(starting) as Starting, latest(idle) as Idle, \
                 latest(busy) as Busy, latest(cap) as Cap by forge, pool",
            ),
        ),
        logs(
            "Jobs and runners, all pools",
            "timeSeries",
            12,
            &pools(
                "stats sum(queued) as Queued, sum(starting) as Starting, sum(idle) as Idle, \
                 sum(busy) as Busy by bin(1m)",
            ),
        ),
        graph("Oldest waiting job (s)", "Maximum", own(&["OldestWaitSeconds"])),
        graph("Since the last complete scan (s)", "Maximum", own(&["SweepAgeSeconds"])),
        graph("Forge API calls left", "Minimum", own(&["AllowanceLeft"])),
        graph(
            "Faults",
            "Maximum",
            own(&["UnannouncedJobs", "IncompleteListings", "OpenBreakers", "FailedCleanups"]),
        ),
        graph(
            "Deliveries",
            "Sum",
            json!([["AWS/ApiGateway", "Count", "ApiId", "${Api}"], [".", "4xx", ".", "."]]),
        ),
        graph("Function errors", "Sum", json!(errors)),
        logs(
            "Warnings and errors",
            "table",
            24,
            "SOURCE '${WebhookLogs}' | SOURCE '${ReconcilerLogs}' | filter level in ['WARN', 'ERROR'] \
             | fields @timestamp, level, message, @message | sort @timestamp desc | limit 50",
        ),
    ];
    let mut body = json!({"widgets": widgets});
    body.sort_all_objects();
    sub(body.to_string())
}
