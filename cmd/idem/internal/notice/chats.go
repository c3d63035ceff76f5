package notice

import (
	"net/url"
	"regexp"
	"strings"
)

// A chat is a service that wants a message in a form of its own.
type chat int

const (
	noChat chat = iota
	slack
	discord
	googleChat
	teamsConnector
	teamsWorkflow
)

// A chat is known by the whole path of its webhooks. Their hosts differ by region and
// by tenant, and a relay has one of its own.
var chatPaths = map[chat]*regexp.Regexp{
	slack:          regexp.MustCompile(`^/services/T\w*/B\w*/[^/]+/?$`),
	discord:        regexp.MustCompile(`^/api(/v\d+)?/webhooks/\d+/[^/]+/?$`),
	googleChat:     regexp.MustCompile(`^/v1/spaces/[^/]+/messages/?$`),
	teamsConnector: regexp.MustCompile(`^/webhook(b2)?/[^/]+/IncomingWebhook/`),
	teamsWorkflow:  regexp.MustCompile(`/workflows/[^/]+/triggers/manual/paths/invoke/?$`),
}

func chatAt(u *url.URL) chat {
	for chat, path := range chatPaths {
		if path.MatchString(u.Path) {
			return chat
		}
	}
	return noChat
}

// teamsFailure is how a connector of Teams says, with a 200, that it has posted nothing.
var teamsFailure = regexp.MustCompile(`Microsoft Teams endpoint returned HTTP error (\d{3})`)

// An object is a JSON object in a form that a chat lays down.
type object = map[string]any

// discordNoEmbeds is the message flag SUPPRESS_EMBEDS.
const discordNoEmbeds = 1 << 2

// payload returns what is posted as JSON.
func (c chat) payload(m message) any {
	switch c {
	case slack:
		return object{"text": m.Text, "unfurl_links": false, "unfurl_media": false}
	case discord:
		return object{"content": m.Text, "allowed_mentions": object{"parse": []string{}}, "flags": discordNoEmbeds}
	case googleChat: // which refuses a member that it does not know
		return object{"text": m.Text}
	case teamsConnector:
		return adaptiveCard(m.Text)
	case teamsWorkflow:
		// Flows that have nothing to do with Teams have such a URL too, and read the plain members.
		card := adaptiveCard(m.Text)
		card["text"], card["finding"], card["record"] = m.Text, m.Finding, m.Record
		return card
	default:
		return m
	}
}

// adaptiveCard puts text in TextRuns, which unlike a TextBlock are not read as Markdown.
func adaptiveCard(text string) object {
	var body []object
	for line := range strings.SplitSeq(text, "\n") {
		var runs []object
		for i, part := range strings.Split(line, "`") {
			run := object{"type": "TextRun", "text": part}
			if i%2 == 1 {
				run["fontType"] = "Monospace"
			}
			if part != "" {
				runs = append(runs, run)
			}
		}
		body = append(body, object{"type": "RichTextBlock", "inlines": runs})
	}
	return object{"type": "message", "attachments": []object{{
		"contentType": "application/vnd.microsoft.card.adaptive",
		"contentUrl":  nil,
		"content":     object{"$schema": "http://adaptivecards.io/schemas/adaptive-card.json", "type": "AdaptiveCard", "version": "1.2", "body": body},
	}}}
}
