// Editors made of the real yjs and y-websocket. Each line of input is [editor, expression], answered by its value.
import { createInterface } from 'node:readline'
import WebSocket from 'ws'
import { WebsocketProvider } from 'y-websocket'
import * as Y from 'yjs'

const editors = {}

function open (url, room, token, headers) {
  const doc = new Y.Doc()
  const editor = { doc, text: doc.getText('text'), status: doc.getMap('flowstate'), closed: null, late: null }
  class Socket extends WebSocket {
    constructor (address, protocols) { super(address, protocols, { headers }) }

    // While `late` is a list, what the server sends waits in it, as on a slow link.
    emit (name, ...rest) {
      if (name === 'message' && editor.late) return editor.late.push(() => super.emit(name, ...rest))
      return super.emit(name, ...rest)
    }
  }
  editor.provider = new WebsocketProvider(url, room, doc, {
    WebSocketPolyfill: Socket,
    protocols: ['flowstate', 'bearer.' + encodeURIComponent(token)],
    disableBc: true,
    maxBackoffTime: 100
  })
  editor.provider.on('closed', event => { editor.closed = event })
  editor.provider.on('connection-error', event => { editor.error = event.message })
  return editor
}

process.setMaxListeners(0)
for await (const line of createInterface({ input: process.stdin })) {
  const [name, code] = JSON.parse(line)
  const editor = Array.isArray(code) ? editors[name] = open(...code) : editors[name]
  const run = new Function('Y', 'editor', 'code', 'with (editor) return eval(code)')
  console.log(JSON.stringify(Array.isArray(code) ? null : run(Y, editor, code) ?? null))
}
process.exit()
