"""Chat messages, checked and put in the form that templates expect. Every chat passes through here."""

from collections.abc import Collection, Mapping, Sequence
from itertools import groupby
from typing import Any

from specdec.chat import exact_json
from specdec.chat.images import LABEL as IMAGE_LABEL
from specdec.chat.images import NO_IMAGES, ChatImages, TooManyImages, is_image
from specdec.chat.parsers.reply import OWN_CALL_ID
from specdec.errors import InvalidRequest

MAX_MESSAGES = 20_000
ROLES = ("system", "developer", "user", "assistant", "tool")

Messages = Sequence[Mapping[str, Any]]


class InvalidMessage(InvalidRequest):
    """A fault at one place in a chat. `param` names the place, as in "messages[2].role"."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class UnsupportedContent(InvalidMessage):
    """A part of a message that the model cannot read."""


def unseen_part(kind: str) -> str:
    """What the model reads in place of a part of a tool's result that is no text.

    The result stays in the chat's history, so to refuse it would end the agent's work for good.
    """
    what = "a picture" if "image" in kind else "audio" if "audio" in kind else "a file"
    return f"[The tool gave {what} here, which you cannot read.]"


def is_list_of_dicts(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, Mapping) for item in value)


def normalize_messages(
    messages: Any, template_roles: Collection[str], images: ChatImages | str = NO_IMAGES
) -> list[dict[str, Any]]:
    """Copies of the messages in which content is one string, and a tool call's arguments are parsed.

    `template_roles` are the roles that the chat template names. They are valid besides `ROLES`.
    `images` gives each image a label to stand in the string, or is the message with which one is refused.
    """
    if isinstance(messages, list | tuple) and len(messages) > MAX_MESSAGES:
        raise InvalidRequest(f"The chat has {len(messages)} messages. Give at most {MAX_MESSAGES}.")
    if not messages or not is_list_of_dicts(messages):
        raise InvalidRequest('A chat is a list of messages such as {"role": "user", "content": "Hello"}.')
    chat = [_message(message, f"messages[{i}]", template_roles, images) for i, message in enumerate(messages)]
    names: dict[str, str] = {}
    for message in chat:  # some templates print the tool's name with its result, and clients give only the id
        names |= {str(c["id"]): c["function"]["name"] for c in message.get("tool_calls") or () if "id" in c}
        if "tool_call_id" in message and (name := names.get(str(message["tool_call_id"]))):
            message.setdefault("name", name)
    return _results_in_order(chat)


def _results_in_order(chat: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Most templates print no ids, so only its place shows which call a result answers."""
    ordered: list[dict[str, Any]] = []
    for is_result, group in groupby(chat, lambda message: message["role"] == "tool"):
        run = list(group)
        if is_result and ordered:
            places = {str(call.get("id")): i for i, call in enumerate(ordered[-1].get("tool_calls", ()))}
            if all(str(result.get("tool_call_id")) in places for result in run):
                run = sorted(run, key=lambda result: places[str(result.get("tool_call_id"))])
        ordered += run
    return ordered


def _message(
    given: Mapping[str, Any], where: str, template_roles: Collection[str], images: ChatImages | str
) -> dict[str, Any]:
    message = {name: value for name, value in given.items() if value is not None}
    message["role"] = _role(message.get("role"), where, template_roles)
    if calls := message.get("tool_calls"):
        message["tool_calls"] = _tool_calls(calls, f"{where}.tool_calls")
    else:
        message.pop("tool_calls", None)  # templates take the key alone as the sign of a call
    if message.get("function_call"):
        raise InvalidMessage(
            f"{where}.function_call is OpenAI's former field for a call. Give it in tool_calls.",
            f"{where}.function_call",
        )
    if "reasoning" in message:
        message.setdefault("reasoning_content", message["reasoning"])
    if not isinstance(reasoning := message.get("reasoning_content", ""), str):
        raise InvalidMessage(f"{where}.reasoning_content must be a string.", f"{where}.reasoning_content")
    if not isinstance(refusal := message.pop("refusal", ""), str):
        raise InvalidMessage(f"{where}.refusal must be a string.", f"{where}.refusal")
    given_content = message.get("content", "" if calls or reasoning or refusal else None)
    content = _text(given_content, where, images, is_result=message["role"] == "tool")
    message["content"] = f"{content}\n{refusal}" if content and refusal else content or refusal
    return message


def _role(role: Any, where: str, template_roles: Collection[str]) -> str:
    if not isinstance(role, str):
        raise InvalidMessage(f'{where} needs a role, such as "user".', f"{where}.role")
    if role in template_roles:
        return role
    if role not in ROLES:
        known = ", ".join([*ROLES, *sorted(set(template_roles) - set(ROLES))])
        raise InvalidMessage(f"{where}.role is {role!r:.40}. Give one of {known:.200}.", f"{where}.role")
    return "system" if role == "developer" else role


def _text(content: Any, where: str, images: ChatImages | str, is_result: bool) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise InvalidMessage(f"{where} needs a content: a string, or a list of parts.", f"{where}.content")
    texts = []
    for index, part in enumerate(content):
        place = f"{where}.content[{index}]"
        match part:
            case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
                texts.append(text)
            case _ if is_image(part):
                texts.append(_image(part, place, images, is_result))
            case {"type": str(kind)} if is_result and kind not in ("text", "refusal"):
                texts.append(unseen_part(kind))
            case _:
                cure = 'Give parts like {"type": "text", "text": "..."}.'
                raise UnsupportedContent(f"{place} is neither text nor an image. {cure}", place)
    # A line break parts two texts. Nothing stands between an image and its neighbours.
    runs = groupby(texts, lambda text: IMAGE_LABEL.fullmatch(text) is not None)
    return "".join(("" if are_images else "\n").join(run) for are_images, run in runs)


def _image(part: Mapping[str, Any], place: str, images: ChatImages | str, is_result: bool) -> str:
    """Its label. In a tool's result, an image that cannot be seen becomes a note, as in `unseen_part`."""
    if isinstance(images, str):
        if is_result:
            return unseen_part("image")
        raise UnsupportedContent(f"{place} is an image. {images}", place)
    try:
        return images.add(part)
    except InvalidRequest as error:
        if is_result and not isinstance(error, TooManyImages):
            return f"[The tool gave a picture here, which you cannot see. {error}]"
        raise InvalidMessage(f"{place}: {error}", place) from error


def _tool_calls(calls: Any, where: str) -> list[Mapping[str, Any]]:
    """OpenAI's clients give a call's arguments as JSON text, and templates expect the object."""
    if not is_list_of_dicts(calls):
        raise InvalidMessage(f"{where} must be a list of objects, one for each call.", where)
    parsed: list[Mapping[str, Any]] = []
    for call in calls:
        function = call.get("function", call)
        if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
            raise InvalidMessage(f'A call in {where} needs a "function" with a "name".', where)
        function = {**function, "arguments": _arguments(function.get("arguments"), call.get("id"), where)}
        parsed.append({**(call if "function" in call else function), "function": function})
    return parsed


def _arguments(given: Any, id_: Any, where: str) -> Mapping[str, Any]:
    try:
        arguments = exact_json.loads(given or "{}") if isinstance(given, str) else given
    except (ValueError, RecursionError) as error:
        if OWN_CALL_ID.fullmatch(str(id_)):  # the model broke this call off, and should see it to mend it
            return {"invalid_json": given}
        raise InvalidMessage(f"The arguments of a call in {where} must be JSON: {error}.", where) from error
    if not isinstance(arguments, Mapping | None):
        raise InvalidMessage(f"The arguments of a call in {where} must be a JSON object.", where)
    return arguments or {}
